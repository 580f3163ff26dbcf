//! Rounds activations to 8 bits.

use dipper_ops::operations::Quantise;
use dipper_ops::{Format, Result};

use crate::Cuda;
use crate::kernel::Argument::{Flag, Read, Word, Words, Write};
use crate::kernel::{Kernel, Named};
use crate::launch::Grid;

/// The arithmetic, for every kernel that quantises.
pub const QUANTISER: &str = include_str!("quantise.cuh");

static QUANTISE: Kernel =
    Kernel { entry: "quantise", sources: &[include_str!("pieces.cuh"), QUANTISER, include_str!("quantise.cu")] };

/// What [`QUANTISER`] reads.
pub fn constants(format: Format) -> [Named<'static>; 2] {
    [("IS_FP8", Flag(format == Format::Fp8Rows)), ("IS_ROTATED", Flag(format == Format::Int8Rotated))]
}

pub fn record(cuda: &mut Cuda, &Quantise { input, format, span, codes, scales }: &Quantise) -> Result<()> {
    cuda.check_format(format)?;
    let arguments = [
        ("input", Read(input)),
        ("codes", Words(Some(codes))),
        ("scales", Write(scales)),
        ("columns", Word(input.width())),
        ("span", Word(span)),
        ("spans", Word(scales.width())),
        ("is_aligned", Word(cuda.address(input).is_multiple_of(16).into())),
    ];
    cuda.launch(&QUANTISE, Grid::new(scales.size(), 128), &[&constants(format), &arguments])
}
