//! KDA's short causal convolution.

use dipper_ops::Result;
use dipper_ops::operations::Convolve;

use crate::Cuda;
use crate::kernel::Argument::{Constant, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

/// The channels of a block: a warp's width.
const CHANNELS: usize = 32;

static CONVOLVE: Kernel = Kernel { entry: "convolve", sources: &[include_str!("convolve.cu")] };

pub fn record(cuda: &mut Cuda, &Convolve { taps, history, target }: &Convolve) -> Result<()> {
    let arguments = [
        ("TAPS", Constant(taps.width())),
        ("taps", Read(taps)),
        ("history", Write(history)),
        ("target", Write(target)),
        ("rows", Word(target.rows())),
        ("channels", Word(target.width())),
    ];
    cuda.launch(&CONVOLVE, Grid::new(target.width().div_ceil(CHANNELS), Grid::THREADS), &[&arguments])
}
