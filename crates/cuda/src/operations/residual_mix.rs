//! Attention residuals.

use dipper_ops::Result;
use dipper_ops::operations::ResidualMix;

use super::rows::{ROWS, Team, pack};
use crate::Cuda;
use crate::kernel::Argument::{Constant, Number, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static PLAIN: Kernel = Kernel { entry: "residual_mix", sources: &[include_str!("residual_mix.cu")] };
static ONE_PASS: Kernel = Kernel { entry: "mix_in_one_pass", sources: &[ROWS, include_str!("residual_mix_pass.cu")] };

pub fn record(cuda: &mut Cuda, mix: &ResidualMix, exact: bool) -> Result<()> {
    let &ResidualMix { saved, running, norm, projection, epsilon, output } = mix;
    let [rows, width] = running.shape();
    let arguments = [
        ("saved", Read(saved)),
        ("running", Read(running)),
        ("norm", Read(norm)),
        ("projection", Read(projection)),
        ("output", Write(output)),
        ("rows", Word(rows)),
        ("width", Word(width)),
        ("blocks", Word(saved.rows() / rows)),
        ("epsilon", Number(epsilon)),
    ];
    let team = Team::new(width, pack(cuda, [saved, running, norm, projection, output], &[width]), exact);
    if !exact && team.keeps_rows() {
        return cuda.launch(&ONE_PASS, team.grid(rows), &[&team.constants(), &arguments]);
    }
    cuda.launch(&PLAIN, Grid::new(rows, 512), &[&[("MOST_SAVED", Constant(ResidualMix::MOST_SAVED))], &arguments])
}
