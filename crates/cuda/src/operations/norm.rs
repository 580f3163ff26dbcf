//! RMS normalisation.

use dipper_ops::Result;
use dipper_ops::operations::Norm;

use super::rows::{ROWS, Team, pack};
use crate::Cuda;
use crate::kernel::Argument::{Number, Read, Word, Write};
use crate::kernel::Kernel;

static NORM: Kernel = Kernel { entry: "norm_rows", sources: &[ROWS, include_str!("norm.cu")] };

pub fn record(cuda: &mut Cuda, &Norm { input, weight, epsilon, output }: &Norm, exact: bool) -> Result<()> {
    let [rows, width] = input.shape();
    let team = Team::new(weight.size(), pack(cuda, [input, weight, output], &[width, weight.size()]), exact);
    let arguments = [
        ("input", Read(input)),
        ("weight", Read(weight)),
        ("output", Write(output)),
        ("rows", Word(rows)),
        ("width", Word(width)),
        ("normalised", Word(weight.size())),
        ("epsilon", Number(epsilon)),
    ];
    cuda.launch(&NORM, team.grid(rows), &[&team.constants(), &arguments])
}
