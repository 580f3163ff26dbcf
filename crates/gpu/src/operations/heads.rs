//! Makes the queries, keys or values of attention out of a projection.

use dipper_ops::operations::Heads;
use dipper_ops::{Result, Tensor};

use super::LANE_THREADS;
use crate::Gpu;
use crate::kernel::Argument::{Constant, Flag, Number, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static KERNEL: Kernel = Kernel { entry: "gather_heads", sources: &[include_str!("heads.wgsl")] };

pub fn record(gpu: &mut Gpu, heads: &Heads) -> Result<()> {
    let weight = heads.norm.and_then(|norm| norm.weight);
    for batch in gpu.batches(heads.input.rows(), usize::MAX, &[heads.input, heads.output]) {
        let count = batch.rows.len() * heads.heads;
        let arguments = [
            ("WIDTH", Constant(heads.head_width())),
            ("PAIRS", Constant(heads.angles.map_or(0, Tensor::width) / 2)),
            ("NORMALISED", Flag(heads.norm.is_some())),
            ("WEIGHTED", Flag(weight.is_some())),
            ("input", Read(batch.of(heads.input))),
            ("weight", Read(weight.unwrap_or(gpu.unused))),
            ("angles", Read(heads.angles.map_or(gpu.unused, |angles| batch.of(angles)))),
            ("output", Write(batch.of(heads.output))),
            ("count", Word(count)),
            ("heads", Word(heads.heads)),
            ("first", Word(heads.first)),
            ("stride", Word(heads.stride)),
            ("input_width", Word(heads.input.width())),
            ("epsilon", Number(heads.norm.map_or(0.0, |norm| norm.epsilon))),
        ];
        gpu.launch(&KERNEL, Grid::covering(count * LANE_THREADS), &[&arguments])?;
    }
    Ok(())
}
