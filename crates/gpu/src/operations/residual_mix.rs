//! Attention residuals: one launch scores the candidates, and a second mixes them.

use dipper_ops::Result;
use dipper_ops::operations::ResidualMix;

use crate::Gpu;
use crate::kernel::Argument::{Constant, Number, ReadQuads, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

const SOURCES: &[&str] = &[include_str!("residual_mix.wgsl")];
static SCORE: Kernel = Kernel { entry: "score_candidates", sources: SOURCES };
static MIX: Kernel = Kernel { entry: "mix_candidates", sources: SOURCES };

pub fn record(gpu: &mut Gpu, mix: &ResidualMix, exact: bool) -> Result<()> {
    let [rows, width] = mix.running.shape();
    let blocks = mix.saved.rows() / rows;
    for batch in gpu.batches(rows, gpu.workspace.size() / (blocks + 1), &[mix.running]) {
        let arguments = [
            ("TEAM", Constant(super::team(exact))),
            ("saved", ReadQuads(mix.saved.slice(batch.rows.start..(blocks - 1) * rows + batch.rows.end))),
            ("running", ReadQuads(batch.of(mix.running))),
            ("norm", ReadQuads(mix.norm.view(1, width))),
            ("projection", ReadQuads(mix.projection.view(1, width))),
            ("scores", Write(gpu.workspace)),
            ("output", Write(batch.of(mix.output))),
            ("blocks", Word(blocks)),
            ("block_size", Word(rows * width)),
            ("width", Word(width)),
            ("epsilon", Number(mix.epsilon)),
        ];
        gpu.launch(&SCORE, Grid::new(batch.rows.len() * (blocks + 1), Grid::THREADS), &[&arguments])?;
        gpu.launch(&MIX, Grid::new(batch.rows.len() * width.div_ceil(Grid::THREADS), Grid::THREADS), &[&arguments])?;
    }
    Ok(())
}
