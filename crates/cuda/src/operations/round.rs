//! Rounds activations to BF16, for tensor cores.

use dipper_ops::Result;

use crate::Cuda;
use crate::blas::Operand;
use crate::driver::Address;
use crate::kernel::Argument::{Number, Pointer, Word};
use crate::kernel::Kernel;
use crate::launch::Grid;

/// The BF16 values in 16 bytes, which is the unit of wide accesses and of the tensor cores' rows.
pub const PIECE: usize = 8;

static ROUND: Kernel =
    Kernel { entry: "round_to_bf16", sources: &[include_str!("pieces.cuh"), include_str!("round.cu")] };

/// `output = factor · input`, with each head padded by zeros to whole pieces.
pub struct Round {
    /// In f32.
    pub input: Operand,
    /// `[rows, heads, width]`
    pub shape: [usize; 3],
    /// The distance between the input's heads.
    pub head_stride: usize,
    pub factor: f32,
    /// A multiple of 16.
    pub output: Address,
}

impl Round {
    /// Rounds `rows` whole rows.
    pub fn rows(input: Operand, rows: usize, output: Address) -> Self {
        Self { input, shape: [rows, 1, input.stride], head_stride: 0, factor: 1.0, output }
    }

    /// Launches it, and returns the rounded rows.
    pub fn launch(self, cuda: &mut Cuda) -> Result<Operand> {
        let Self { input, shape: [rows, heads, width], head_stride, factor, output } = self;
        let stride = heads * width.next_multiple_of(PIECE);
        let is_aligned = input.is_aligned() && head_stride.is_multiple_of(4) && width.is_multiple_of(PIECE);
        let arguments = [
            ("input", Pointer("const float", input.address)),
            ("output", Pointer("u16", output)),
            ("pieces", Word(rows * stride / PIECE)),
            ("heads", Word(heads)),
            ("width", Word(width)),
            ("row_stride", Word(input.stride)),
            ("head_stride", Word(head_stride)),
            ("is_aligned", Word(is_aligned.into())),
            ("factor", Number(factor)),
        ];
        cuda.launch(&ROUND, Grid::covering(rows * stride / PIECE), &[&arguments])?;
        Ok(Operand::bf16(output, stride))
    }
}
