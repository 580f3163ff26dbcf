//! A residual connection with a gate for each channel.

use dipper_ops::Result;
use dipper_ops::operations::{GatedAdd, Gates};

use crate::Gpu;
use crate::kernel::Argument::{Read, ReadWords, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static KERNEL: Kernel = Kernel { entry: "gated_add", sources: &[include_str!("gated_add.wgsl")] };

pub fn record(gpu: &mut Gpu, add: &GatedAdd) -> Result<()> {
    let Gates { table, choices } = add.gates;
    for batch in gpu.batches(add.target.rows(), usize::MAX, &[add.target]) {
        let output = batch.of(add.target);
        let arguments = [
            ("input", Read(batch.of(add.input))),
            ("gates", Read(table)),
            ("choices", ReadWords(choices.map_or(gpu.unused, |choices| batch.of(choices)))),
            ("output", Write(output)),
            ("entries", Word(choices.map_or(1, |_| table.rows()))),
            ("count", Word(output.size())),
            ("width", Word(output.width())),
        ];
        gpu.launch(&KERNEL, Grid::covering(output.size()), &[&arguments])?;
    }
    Ok(())
}
