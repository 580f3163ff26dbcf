//! KDA's short causal convolution.

use dipper_ops::Result;
use dipper_ops::operations::Convolve;

use crate::Gpu;
use crate::kernel::Argument::{Constant, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static KERNEL: Kernel = Kernel { entry: "convolve", sources: &[include_str!("convolve.wgsl")] };

/// The most rows that a thread loops over.
const MOST_ROWS: usize = 2048;

pub fn record(gpu: &mut Gpu, convolve: &Convolve) -> Result<()> {
    let [channels, taps] = convolve.taps.shape();
    for batch in gpu.batches(convolve.target.rows(), MOST_ROWS, &[convolve.target]) {
        let arguments = [
            ("TAPS", Constant(taps)),
            ("taps", Read(convolve.taps)),
            ("history", Write(convolve.history)),
            ("signal", Write(batch.of(convolve.target))),
            ("rows", Word(batch.rows.len())),
            ("channels", Word(channels)),
        ];
        gpu.launch(&KERNEL, Grid::covering(channels), &[&arguments])?;
    }
    Ok(())
}
