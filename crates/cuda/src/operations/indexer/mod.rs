//! The indexer's scores, and the choice of the best positions.

use dipper_ops::Result;
use dipper_ops::operations::{IndexScores, Select};

use super::vector::is_in_quads;
use crate::kernel::Argument::{Constant, Pointer, Read, Word, Words, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::{Cuda, WORKSPACE_BYTES};

static PLAIN: Kernel = Kernel { entry: "index_scores_plain", sources: &[include_str!("plain.cu")] };
static SCORE: Kernel =
    Kernel { entry: "index_scores", sources: &[include_str!("../split.cuh"), include_str!("scores.cu")] };
static SELECT: Kernel = Kernel { entry: "select_positions", sources: &[include_str!("select.cu")] };

/// The most rows of a launch, which lie along y.
const MOST_ROWS: usize = 1 << 15;
/// The widest keys of which 16 fit in a warp's registers.
const WIDEST: usize = 128;
/// The shared memory for a block's queries, and the most rows that share its keys.
const QUERY_BYTES: usize = 72 << 10;
const SHARERS: usize = 4;

/// The bytes of a score.
const DIGITS: usize = 4;
/// The size of `Record` in `select.cu`.
const RECORD_BYTES: usize = 4 * (DIGITS * 256 + 4);
/// The fewest positions that are worth a block, and the most blocks on a row, each of which reads all counts.
const LEAST_PART: usize = 4096;
const MOST_PARTS: usize = 64;

pub fn score(cuda: &mut Cuda, scores: &IndexScores, exact: bool) -> Result<()> {
    let ([rows, heads], [positions, width]) = (scores.weights.shape(), scores.keys.shape());
    let row_bytes = 4 * heads.next_multiple_of(8) * (width + 1);
    let on_tensor_cores = !exact
        && width.is_multiple_of(16)
        && width <= WIDEST
        && row_bytes <= QUERY_BYTES
        && is_in_quads(cuda, [scores.query, scores.keys]);
    for first in (0..rows).step_by(MOST_ROWS) {
        let own = first..rows.min(first + MOST_ROWS);
        let arguments = [
            ("query", Read(scores.query.slice(own.clone()))),
            ("weights", Read(scores.weights.slice(own.clone()))),
            ("keys", Read(scores.keys)),
            ("output", Write(scores.output.slice(own.clone()))),
            ("heads", Word(heads)),
            ("positions", Word(positions)),
            ("reach", Word(scores.positions_seen(first))),
        ];
        if on_tensor_cores {
            let sharers = (QUERY_BYTES / row_bytes).min(SHARERS).min(own.len());
            let groups = own.len().div_ceil(sharers);
            // One wave of blocks where that divides evenly, and else enough waves for the last not to matter.
            let parts = (2 * cuda.multiprocessors * groups.min(4)).div_ceil(groups);
            let blocks = [parts.min(positions.div_ceil(Grid::THREADS / 2)), groups, 1];
            let shape = [("WIDTH", Constant(width)), ("rows", Word(own.len())), ("sharers", Word(sharers))];
            let grid = Grid { blocks, threads: Grid::THREADS, shared_bytes: sharers * row_bytes };
            cuda.launch(&SCORE, grid, &[&arguments, &shape])?;
        } else {
            let grid = Grid { blocks: [positions.div_ceil(Grid::THREADS), own.len(), 1], ..Grid::covering(0) };
            cuda.launch(&PLAIN, grid, &[&arguments, &[("width", Word(width))]])?;
        }
    }
    Ok(())
}

/// A launch counts the values of each byte in turn, and the last writes the lists.
pub fn select(cuda: &mut Cuda, select: &Select) -> Result<()> {
    const { assert!(MOST_ROWS * RECORD_BYTES <= WORKSPACE_BYTES) };
    let [rows, positions] = select.scores.shape();
    let parts = (cuda.multiprocessors / rows).min(positions.div_ceil(LEAST_PART)).clamp(1, MOST_PARTS);
    for first in (0..rows).step_by(MOST_ROWS) {
        let own = first..rows.min(first + MOST_ROWS);
        for stage in 0..=DIGITS {
            let arguments = [
                ("DIGITS", Constant(DIGITS)),
                ("RECORD_BYTES", Constant(RECORD_BYTES)),
                ("scores", Words(Some(select.scores.slice(own.clone())))),
                ("records", Pointer("void", cuda.workspace)),
                ("output", Words(Some(select.output.slice(own.clone())))),
                ("positions", Word(positions)),
                ("reach", Word(select.positions_seen(first))),
                ("chosen", Word(select.output.width())),
                ("span", Word(positions.div_ceil(parts))),
                ("stage", Word(stage)),
            ];
            cuda.launch(
                &SELECT,
                Grid { blocks: [parts, own.len(), 1], threads: 1024, shared_bytes: 0 },
                &[&arguments],
            )?;
        }
    }
    Ok(())
}
