//! Gathers what a convolution's kernel sees.

use std::ops::Range;

use dipper_ops::operations::{Axis, Unfold};
use dipper_ops::{Error, Result, Tensor};

use crate::Cuda;
use crate::blas::{Element, Operand};
use crate::kernel::Argument::{Constant, Flag, Long, Pointer, Read, Value, Word};
use crate::kernel::Kernel;
use crate::launch::Grid;

const WARP: usize = 32;
const THREADS: usize = 128;
/// The channels for which a warp finds its taps' sources once.
const SPAN: usize = 128;

static UNFOLD: Kernel = Kernel { entry: "unfold", sources: &[include_str!("unfold.cu")] };

/// The words of the prelude's `Axis`.
fn words(axis: Axis) -> Result<[u32; 7]> {
    let Axis { length, taps, stride, dilation, padding, reflect } = axis;
    if [padding[0] + length + padding[1], stride, dilation].iter().any(|size| *size >= 1 << 31) {
        return Err(Error::Unsupported(format!("{axis:?} is too long for a GPU")));
    }
    Ok([length, taps, stride, dilation, padding[0], reflect.into(), axis.outputs()].map(|value| value as u32))
}

pub fn record(cuda: &mut Cuda, &Unfold { input, axes, first, output }: &Unfold) -> Result<()> {
    let target = Operand::f32(cuda.address(output), output.width());
    gather(cuda, input, axes, first..first + output.rows(), target, false)
}

/// Gathers the patches of some output positions, in f32 or in BF16; or if `is_rest`, what rounding to BF16 loses.
pub fn gather(
    cuda: &mut Cuda,
    input: Tensor,
    axes: [Axis; 3],
    positions: Range<usize>,
    output: Operand,
    is_rest: bool,
) -> Result<()> {
    let axes = [words(axes[0])?, words(axes[1])?, words(axes[2])?];
    let items = positions.len() * input.width().div_ceil(SPAN);
    let arguments = [
        ("ROUNDS", Flag(output.element == Element::Bf16)),
        ("SPAN", Constant(SPAN)),
        ("input", Read(input)),
        ("output", Pointer("void", output.address)),
        ("first", Long(positions.start)),
        ("items", Word(items)),
        ("is_rest", Word(is_rest.into())),
        ("channels", Word(input.width())),
        ("time", Value("Axis", 4, bytemuck::bytes_of(&axes[0]))),
        ("height", Value("Axis", 4, bytemuck::bytes_of(&axes[1]))),
        ("width", Value("Axis", 4, bytemuck::bytes_of(&axes[2]))),
    ];
    cuda.launch(&UNFOLD, Grid::new(items.div_ceil(THREADS / WARP), THREADS), &[&arguments])
}
