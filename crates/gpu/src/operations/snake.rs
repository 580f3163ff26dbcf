//! The periodic activation of audio autoencoders.

use dipper_ops::Result;
use dipper_ops::operations::Snake;

use crate::Gpu;
use crate::kernel::Argument::{Constant, Flag, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static KERNEL: Kernel = Kernel { entry: "snake", sources: &[include_str!("snake.wgsl")] };

/// The samples on either side of an output that the two filters reach.
const REACH: usize = Snake::TAPS / 2;

pub fn record(gpu: &mut Gpu, snake: &Snake) -> Result<()> {
    let [samples, channels] = snake.input.shape();
    let [up, down] = snake.filters.unwrap_or([gpu.unused; 2]);
    for batch in gpu.batches(samples, gpu.bindable_rows(channels).saturating_sub(2 * REACH), &[]) {
        // The kernel takes these samples for the whole signal. No output of the batch reaches an end that is false.
        let seen = batch.rows.start.saturating_sub(REACH)..samples.min(batch.rows.end + REACH);
        let output = batch.of(snake.output);
        let arguments = [
            ("TAPS", Constant(Snake::TAPS)),
            ("DELAY", Constant(Snake::DELAY)),
            ("FILTERED", Flag(snake.filters.is_some())),
            ("input", Read(snake.input.slice(seen.clone()))),
            ("frequencies", Read(snake.frequencies)),
            ("amplitudes", Read(snake.amplitudes)),
            ("up", Read(up)),
            ("down", Read(down)),
            ("output", Write(output)),
            ("count", Word(output.size())),
            ("channels", Word(channels)),
            ("samples", Word(seen.len())),
            ("first", Word(batch.rows.start - seen.start)),
        ];
        gpu.launch(&KERNEL, Grid::covering(output.size()), &[&arguments])?;
    }
    Ok(())
}
