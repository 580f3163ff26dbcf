//! RMS normalisation.

use dipper_ops::Result;
use dipper_ops::operations::Norm;

use crate::Gpu;
use crate::kernel::Argument::{Constant, Number, Read, ReadQuads, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static KERNEL: Kernel = Kernel { entry: "norm", sources: &[include_str!("norm.wgsl")] };

pub fn record(gpu: &mut Gpu, norm: &Norm, exact: bool) -> Result<()> {
    for batch in gpu.batches(norm.input.rows(), usize::MAX, &[norm.input]) {
        // A lone row is written by several workgroups, each of which finds the whole sum for itself.
        let parts = if batch.rows.len() == 1 && !exact { norm.input.width().div_ceil(Grid::THREADS) } else { 1 };
        let arguments = [
            ("TEAM", Constant(super::team(exact))),
            ("input", ReadQuads(batch.of(norm.input))),
            ("weight", Read(norm.weight)),
            ("output", Write(batch.of(norm.output))),
            ("width", Word(norm.input.width())),
            ("normalised", Word(norm.weight.size())),
            ("parts", Word(parts)),
            ("epsilon", Number(norm.epsilon)),
        ];
        gpu.launch(&KERNEL, Grid::new(batch.rows.len() * parts, Grid::THREADS), &[&arguments])?;
    }
    Ok(())
}
