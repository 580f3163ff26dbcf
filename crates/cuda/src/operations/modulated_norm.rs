//! RMS and layer normalisation, with a shift and a scale for each row.

use dipper_ops::Result;
use dipper_ops::operations::ModulatedNorm;

use super::rows::{ROWS, Team, pack};
use crate::Cuda;
use crate::kernel::Argument::{Number, Optional, Read, Word, Words, Write};
use crate::kernel::Kernel;

static MODULATED_NORM: Kernel = Kernel { entry: "modulated_norm", sources: &[ROWS, include_str!("modulated_norm.cu")] };

pub fn record(cuda: &mut Cuda, operation: &ModulatedNorm, exact: bool) -> Result<()> {
    let &ModulatedNorm { input, norm, modulation, output } = operation;
    let [rows, width] = input.shape();
    let (shifts, scales) = modulation.map(|all| (all.shifts, all.scales)).unzip();
    let tensors = [input, norm.weight, output].into_iter().chain(norm.bias).chain(shifts).chain(scales);
    let team = Team::new(width, pack(cuda, tensors, &[width]), exact);
    let arguments = [
        ("input", Read(input)),
        ("weight", Read(norm.weight)),
        ("bias", Optional(norm.bias)),
        ("choices", Words(modulation.map(|all| all.choices))),
        ("shifts", Optional(shifts)),
        ("scales", Optional(scales)),
        ("output", Write(output)),
        ("rows", Word(rows)),
        ("width", Word(width)),
        ("epsilon", Number(norm.epsilon)),
    ];
    cuda.launch(&MODULATED_NORM, team.grid(rows), &[&team.constants(), &arguments])
}
