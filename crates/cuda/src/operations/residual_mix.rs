//! Attention residuals.
//!
//! One kernel scores the candidates side by side and another mixes them, which spreads even one row over many
//! multiprocessors. With rows enough to fill the device it is faster to read each candidate only once.

use dipper_ops::operations::ResidualMix;
use dipper_ops::{Error, Result};

use super::rows::{ROWS, Team, pack};
use crate::kernel::Argument::{Constant, Number, Pointer, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::{Cuda, WORKSPACE_BYTES};

const FEWEST_ROWS_IN_ONE_PASS: usize = 33;
/// The mixing kernel has a thread for each score.
const THREADS: usize = ResidualMix::MOST_SAVED + 1;

const CANDIDATES: &str = include_str!("residual_mix.cuh");
static SCORE: Kernel =
    Kernel { entry: "score_candidates", sources: &[ROWS, CANDIDATES, include_str!("residual_mix_score.cu")] };
static MIX: Kernel = Kernel { entry: "mix_candidates", sources: &[CANDIDATES, include_str!("residual_mix.cu")] };
static ONE_PASS: Kernel =
    Kernel { entry: "mix_in_one_pass", sources: &[ROWS, CANDIDATES, include_str!("residual_mix_pass.cu")] };

pub fn record(cuda: &mut Cuda, mix: &ResidualMix, exact: bool) -> Result<()> {
    let &ResidualMix { saved, running, norm, projection, epsilon, output } = mix;
    let ([rows, width], candidates) = (running.shape(), saved.rows() + running.rows());
    let arguments = [
        ("saved", Read(saved)),
        ("running", Read(running)),
        ("norm", Read(norm)),
        ("projection", Read(projection)),
        ("scores", Pointer("float", cuda.workspace)),
        ("output", Write(output)),
        ("rows", Word(rows)),
        ("width", Word(width)),
        ("blocks", Word(saved.rows() / rows)),
        ("epsilon", Number(epsilon)),
    ];
    let pack = pack(cuda, [saved, running, norm, projection, output], &[width]);
    let team = if exact { Team::ONE_WARP } else { Team::new(width, pack, false) };
    if team.keeps_rows() && rows >= FEWEST_ROWS_IN_ONE_PASS {
        return cuda.launch(&ONE_PASS, team.grid(rows), &[&team.constants(), &arguments]);
    }
    if 4 * candidates > WORKSPACE_BYTES {
        return Err(Error::Unsupported(format!("a step of {rows} rows is too long for a GPU")));
    }
    cuda.launch(&SCORE, team.grid(candidates), &[&team.constants(), &arguments])?;
    let grid = Grid { blocks: [rows, width.div_ceil(pack * THREADS), 1], ..Grid::new(1, THREADS) };
    cuda.launch(&MIX, grid, &[&[("PACK", Constant(pack))], &arguments])
}
