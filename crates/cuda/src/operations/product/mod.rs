//! Matrix products with the pass that would follow each done in its registers.
//!
//! A [`Form`] is such a pass. Hopper runs it with weights in BF16 or 8 bits, and every other card with those in 8 bits.

mod hopper;
mod portable;

use dipper_ops::operations::Epilogue;
use dipper_ops::{Format, Result, Tensor, Weights};

use super::epilogue_bytes;
use crate::Cuda;
use crate::blas::{Element, Operand};
use crate::driver::Address;
use crate::kernel::Argument::{Flag, Pointer, Records, Value, Word};
use crate::kernel::{Kernel, Named};

/// The rows of each of a tile's two panels of weights, unless the form lets narrower ones fill the GPU better.
pub const PANEL_ROWS: usize = 128;

/// What a form's text follows on Hopper, and on other cards.
pub const HOPPER: &str = concat!(
    include_str!("../../hopper.cuh"),
    include_str!("../pieces.cuh"),
    include_str!("sums.cuh"),
    include_str!("hopper.cuh")
);
pub const PORTABLE: &str =
    concat!(include_str!("../pieces.cuh"), include_str!("sums.cuh"), include_str!("portable.cuh"));

/// Makes the [`Form`] in a file.
macro_rules! form {
    ($entry:literal, $file:literal, $needs:expr) => {{
        use $crate::kernel::Kernel;
        use $crate::operations::product::{Form, HOPPER, PORTABLE};
        Form {
            hopper: Kernel { entry: $entry, sources: &[HOPPER, include_str!($file)] },
            portable: Kernel { entry: $entry, sources: &[PORTABLE, include_str!($file)] },
            needs: $needs,
        }
    }};
}
pub(crate) use form;

static STORE: Form = form!("store_product", "store.cu", Needs::Nothing);

/// What becomes of a product's sums: see `sums.cuh`.
pub struct Form {
    pub hopper: Kernel,
    pub portable: Kernel,
    pub needs: Needs,
}

/// What a form asks of the way that the outputs are cut up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    /// A warp holds the same outputs of two matrices.
    Pairs,
    /// A warp holds whole panels of [`PANEL_ROWS`].
    Panels,
}

/// The rows that the weights meet, in their format. Each starts at a multiple of 16 bytes.
#[derive(Clone, Copy)]
pub struct Input {
    pub rows: usize,
    pub values: Address,
    /// The bytes from one row to the next.
    pub stride: usize,
    /// In 8 bits, a row's scales, and the number of floats from them to the next row's.
    pub scales: Address,
    pub scale_stride: usize,
    /// The columns that tensor cores add up: all, or a multiple of 128. Integers have a scale for each such span.
    pub span: usize,
}

impl Input {
    /// What [`Quantise`](dipper_ops::operations::Quantise) has made.
    pub fn apart(cuda: &Cuda, codes: Tensor, scales: Tensor, span: usize) -> Self {
        let (values, stride, scale_stride) = (cuda.address(codes), 4 * codes.width(), scales.width());
        Self { rows: codes.rows(), values, stride, scales: cuda.address(scales), scale_stride, span }
    }

    /// Rows in BF16, or in 8 bits in the same room: each row's codes, and right after them its scales.
    pub fn in_room(room: Operand, rows: usize, span: usize) -> Self {
        let (values, width) = (room.address, room.stride);
        Self { rows, values, stride: 2 * width, scales: values + width as u64, scale_stride: width / 2, span }
    }
}

/// A product that is ready to be cut up.
struct Product<'a> {
    form: &'static Form,
    input: Input,
    /// The form's matrices, the last of them repeated, each with the address of its codes.
    matrices: [(Weights, Address); 3],
    /// The rows of all the form's matrices.
    outputs: usize,
    /// The bytes of a row of each.
    row_bytes: usize,
    has_spans: bool,
    /// Those that do not depend on the cut.
    arguments: [&'a [Named<'a>]; 3],
}

impl Form {
    /// Multiplies `input` by up to three matrices of one format, whose rows are whole pieces of 16 bytes.
    pub fn launch(&'static self, cuda: &mut Cuda, input: Input, weights: &[Weights], own: [&[Named]; 2]) -> Result<()> {
        if input.rows == 0 {
            return Ok(());
        }
        cuda.settle()?;
        let Weights { format, columns, .. } = weights[0];
        let all = [0, 1, 2].map(|index| weights[index.min(weights.len() - 1)]);
        let [first, second, third] = all.map(|weights| cuda.stacks.acquire(weights, &cuda.stream));
        let places = [first?, second?, third?];
        let records = [0, 1, 2].map(|index| {
            [
                ("codes", Pointer("const u8", places[index].start)),
                ("scales", Pointer("const float", places[index].start + places[index].scales_offset)),
                ("rows", Word(all[index].rows)),
            ]
        });
        let (row_bytes, has_spans) = (format.code_bytes(1, columns), format.is_eight_bit() && input.span < columns);
        let arguments = [
            ("IS_INT8", Flag(matches!(format, Format::Int8Rows | Format::Int8Rotated))),
            ("IS_FP8", Flag(format == Format::Fp8Rows)),
            ("HAS_SPANS", Flag(has_spans)),
            ("matrices", Records(3, records.as_flattened())),
            ("input_scales", Pointer("const float", input.scales)),
            ("scale_stride", Word(input.scale_stride)),
            ("span", Word(input.span)),
            ("rows", Word(input.rows)),
            ("columns", Word(row_bytes)),
        ];
        let product = Product {
            form: self,
            input,
            matrices: [0, 1, 2].map(|index| (all[index], places[index].start)),
            outputs: weights.iter().map(|weights| weights.rows).sum(),
            row_bytes,
            has_spans,
            arguments: [&arguments, own[0], own[1]],
        };
        if cuda.architecture.is_hopper() { hopper::launch(cuda, &product) } else { portable::launch(cuda, &product) }
    }
}

/// Stores a product with 8-bit weights: in f32 through an epilogue, or as it is in BF16 and whole pieces.
pub fn store(cuda: &mut Cuda, input: Input, weights: Weights, epilogue: Epilogue, output: Operand) -> Result<()> {
    let epilogue = epilogue_bytes(epilogue);
    let arguments = [
        ("ROUNDS", Flag(output.element == Element::Bf16)),
        ("output", Pointer("void", output.address)),
        ("output_stride", Word(output.stride)),
        ("epilogue", Value("Epilogue", 4, &epilogue)),
    ];
    STORE.launch(cuda, input, &[weights], [&arguments, &[]])
}
