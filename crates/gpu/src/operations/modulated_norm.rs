//! RMS and layer normalisation, with a shift and a scale for each row.

use dipper_ops::Result;
use dipper_ops::operations::{ModulatedNorm, Normalisation};

use crate::Gpu;
use crate::kernel::Argument::{Constant, Flag, Number, Read, ReadQuads, ReadWords, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static KERNEL: Kernel = Kernel { entry: "modulated_norm", sources: &[include_str!("modulated_norm.wgsl")] };

pub fn record(gpu: &mut Gpu, norm: &ModulatedNorm, exact: bool) -> Result<()> {
    let (Normalisation { weight, bias, epsilon }, modulation) = (norm.norm, norm.modulation);
    for batch in gpu.batches(norm.input.rows(), usize::MAX, &[norm.input]) {
        let [choices, shifts, scales] =
            modulation.map_or([gpu.unused; 3], |all| [batch.of(all.choices), all.shifts, all.scales]);
        let arguments = [
            ("TEAM", Constant(super::team(exact))),
            ("CENTRED", Flag(bias.is_some())),
            ("input", ReadQuads(batch.of(norm.input))),
            ("weight", Read(weight)),
            ("bias", Read(bias.unwrap_or(gpu.unused))),
            ("choices", ReadWords(choices)),
            ("shifts", Read(shifts)),
            ("scales", Read(scales)),
            ("output", Write(batch.of(norm.output))),
            ("entries", Word(modulation.map_or(0, |all| all.shifts.rows()))),
            ("width", Word(norm.input.width())),
            ("epsilon", Number(epsilon)),
        ];
        gpu.launch(&KERNEL, Grid::new(batch.rows.len(), Grid::THREADS), &[&arguments])?;
    }
    Ok(())
}
