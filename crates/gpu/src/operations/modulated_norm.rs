//! RMS and layer normalisation, with a shift and a scale for each row.

use dipper_ops::Result;
use dipper_ops::operations::{ModulatedNorm, Normalisation};

use crate::Gpu;
use crate::kernel::Argument::{Constant, Flag, Number, ReadQuads, ReadWords, Word, Write};
use crate::kernel::{Kernel, Named};
use crate::launch::{Batch, Grid};

/// The functions that normalise and modulate a row.
pub const ROW: &str = include_str!("modulated_row.wgsl");
static KERNEL: Kernel = Kernel { entry: "modulated_norm", sources: &[ROW, include_str!("modulated_norm.wgsl")] };

/// The arguments that [`ROW`] needs.
pub fn arguments(gpu: &Gpu, norm: &ModulatedNorm, batch: &Batch, exact: bool) -> [Named<'static>; 11] {
    let (Normalisation { weight, bias, epsilon }, modulation) = (norm.norm, norm.modulation);
    let [choices, shifts, scales] =
        modulation.map_or([gpu.unused; 3], |all| [batch.of(all.choices), all.shifts, all.scales]);
    [
        ("TEAM", Constant(super::team(exact))),
        ("CENTRED", Flag(bias.is_some())),
        ("input", ReadQuads(batch.of(norm.input))),
        ("weight", ReadQuads(weight)),
        ("bias", ReadQuads(bias.unwrap_or(gpu.unused))),
        ("choices", ReadWords(choices)),
        ("shifts", ReadQuads(shifts)),
        ("scales", ReadQuads(scales)),
        ("entries", Word(modulation.map_or(0, |all| all.shifts.rows()))),
        ("width", Word(norm.input.width())),
        ("epsilon", Number(epsilon)),
    ]
}

pub fn record(gpu: &mut Gpu, norm: &ModulatedNorm, exact: bool) -> Result<()> {
    for batch in gpu.batches(norm.input.rows(), usize::MAX, &[norm.input]) {
        let (arguments, output) = (arguments(gpu, norm, &batch, exact), Write(batch.of(norm.output)));
        gpu.launch(&KERNEL, Grid::new(batch.rows.len(), Grid::THREADS), &[&arguments, &[("output", output)]])?;
    }
    Ok(())
}
