//! The periodic activation of audio autoencoders.

use dipper_ops::Result;
use dipper_ops::operations::Snake;

use crate::Cuda;
use crate::kernel::Argument::{Constant, Flag, Optional, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

/// The samples that a thread takes. Filters make it activate `TAPS − 2` values more than twice that.
const RUN: usize = 16;

static SNAKE: Kernel = Kernel { entry: "snake", sources: &[include_str!("snake.cu")] };

pub fn record(cuda: &mut Cuda, &Snake { input, frequencies, amplitudes, filters, output }: &Snake) -> Result<()> {
    let [samples, channels] = input.shape();
    let arguments = [
        ("FILTERED", Flag(filters.is_some())),
        ("RUN", Constant(RUN)),
        ("TAPS", Constant(Snake::TAPS)),
        ("input", Read(input)),
        ("frequencies", Read(frequencies)),
        ("amplitudes", Read(amplitudes)),
        ("up", Optional(filters.map(|[up, _]| up))),
        ("down", Optional(filters.map(|[_, down]| down))),
        ("output", Write(output)),
        ("samples", Word(samples)),
        ("channels", Word(channels)),
    ];
    cuda.launch(&SNAKE, Grid::covering(samples.div_ceil(RUN) * channels), &[&arguments])
}
