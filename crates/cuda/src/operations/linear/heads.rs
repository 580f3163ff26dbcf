//! The product for each head, for many rows on tensor cores.

use dipper_ops::operations::HeadLinear;
use dipper_ops::{Format, Result};

use crate::Cuda;
use crate::kernel::Argument::{Constant, Read, Stack, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

/// The rows and the columns of weights that a block holds at once.
const SIDE: usize = 128;
/// Those of a block, which each take 16 tokens.
const WARPS: usize = 4;

static TILED: Kernel =
    Kernel { entry: "head_linear_tiled", sources: &[include_str!("../split.cuh"), include_str!("heads.cu")] };

/// Whether it serves an operation. It moves weights in eights, and activations in pairs.
pub fn applies(cuda: &Cuda, head_linear: &HeadLinear) -> bool {
    let &HeadLinear { input, weights, output } = head_linear;
    input.rows() > 8
        && weights.format == Format::Bf16
        && weights.columns.is_multiple_of(8)
        && [weights.rows, head_linear.carried()].into_iter().all(|size| size.is_multiple_of(2))
        && [input, output].into_iter().all(|tensor| cuda.address(tensor).is_multiple_of(8))
}

pub fn record(cuda: &mut Cuda, head_linear: &HeadLinear) -> Result<()> {
    let &HeadLinear { input, weights, output } = head_linear;
    let arguments = [
        ("SIDE", Constant(SIDE)),
        ("weights", Stack(weights)),
        ("input", Read(input)),
        ("output", Write(output)),
        ("tokens", Word(input.rows())),
        ("carried", Word(head_linear.carried())),
    ];
    let blocks = input.rows().div_ceil(16 * WARPS) * weights.count * weights.rows.div_ceil(SIDE);
    cuda.launch(&TILED, Grid::new(blocks, 32 * WARPS).with_shared(2 * SIDE * (SIDE + 8)), &[&arguments])
}
