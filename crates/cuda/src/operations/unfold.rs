//! Gathers what a convolution's kernel sees.

use dipper_ops::operations::{Axis, Unfold};
use dipper_ops::{Error, Result};

use crate::Cuda;
use crate::kernel::Argument::{Long, Read, Value, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

const WARP: usize = 32;
const THREADS: usize = 128;

static UNFOLD: Kernel = Kernel { entry: "unfold", sources: &[include_str!("unfold.cu")] };

/// The words of the prelude's `Axis`.
fn words(axis: Axis) -> Result<[u32; 7]> {
    let Axis { length, taps, stride, dilation, padding, reflect } = axis;
    if [padding[0] + length + padding[1], stride, dilation].iter().any(|size| *size >= 1 << 31) {
        return Err(Error::Unsupported(format!("{axis:?} is too long for a GPU")));
    }
    Ok([length, taps, stride, dilation, padding[0], reflect.into(), axis.outputs()].map(|value| value as u32))
}

pub fn record(cuda: &mut Cuda, unfold: &Unfold) -> Result<()> {
    let &Unfold { input, axes: [time, height, width], first, output } = unfold;
    let axes = [words(time)?, words(height)?, words(width)?];
    let items = output.rows() * input.width().div_ceil(WARP);
    let arguments = [
        ("input", Read(input)),
        ("output", Write(output)),
        ("first", Long(first)),
        ("items", Word(items)),
        ("channels", Word(input.width())),
        ("time", Value("Axis", 4, bytemuck::bytes_of(&axes[0]))),
        ("height", Value("Axis", 4, bytemuck::bytes_of(&axes[1]))),
        ("width", Value("Axis", 4, bytemuck::bytes_of(&axes[2]))),
    ];
    cuda.launch(&UNFOLD, Grid::new(items.div_ceil(THREADS / WARP), THREADS), &[&arguments])
}
