//! Attention for a few rows, whose work lies in the length of the context, so that is what the blocks divide.

use std::ops::Range;

use dipper_ops::operations::{Attention, SparseAttention};
use dipper_ops::{Result, Tensor};

use crate::kernel::Argument::{Constant, Flag, Number, Pointer, Read, Word, Words, Write};
use crate::kernel::{Kernel, Named};
use crate::launch::Grid;
use crate::operations::vector::is_in_quads;
use crate::{Cuda, WORKSPACE_BYTES};

const PARTS: &str = include_str!("parts.cuh");
static ATTEND: Kernel = Kernel { entry: "attend_split", sources: &[PARTS, include_str!("split.cu")] };
static LATENT: Kernel = Kernel {
    entry: "attend_latent_split",
    sources: &[include_str!("../split.cuh"), PARTS, include_str!("split_latent.cu")],
};
static MERGE: Kernel = Kernel { entry: "merge_splits", sources: &[PARTS, include_str!("merge.cu")] };

/// More rows go to flash attention.
const MOST_ROWS: usize = 32;
/// The widest key whose heads fit in a warp's registers.
const WIDEST: usize = 640;
/// `PART_TAIL` in `parts.cuh`.
const PART_TAIL: usize = 4;
/// The fewest positions that are worth a team's while, given that splits must be merged.
const FEWEST_POSITIONS: usize = 8;
/// With more splits, merging would take longer than attending.
const MOST_SPLITS: usize = 64;
/// The heads that a block takes on tensor cores, and the shortest context for which that pays.
const LATENT_HEADS: usize = 32;
const FEWEST_LATENT_POSITIONS: usize = 1536;

pub fn applies(cuda: &Cuda, attention: &Attention) -> bool {
    let Attention { query, keys, values, output, .. } = *attention;
    let widths = [attention.key_width(), attention.value_width(), attention.value_stride()];
    query.rows() <= MOST_ROWS
        && attention.heads < 1 << 16
        && (4..=WIDEST).contains(&widths[0])
        && (4..=widths[0]).contains(&widths[1])
        && widths.iter().all(|width| width.is_multiple_of(4))
        && is_in_quads(cuda, [query, keys, values, output])
}

pub fn record(cuda: &mut Cuda, attention: &Attention) -> Result<()> {
    let splits = match suits_tensor_cores(attention) {
        true => on_tensor_cores(cuda, attention, None)?,
        false => in_teams(cuda, attention)?,
    };
    merge(cuda, attention, splits)
}

/// Some rows of sparse attention, as if each had listed the first positions.
fn like_dense(sparse: &SparseAttention, rows: Range<usize>) -> Attention {
    let keys = sparse.entries.slice(0..sparse.positions.width());
    Attention { keys, values: keys, causal: false, ..sparse.dense(rows) }
}

/// Whether there are lists to read, and the kernel for tensor cores can follow them. It takes any number of rows.
pub fn applies_to_lists(cuda: &Cuda, sparse: &SparseAttention) -> bool {
    let first = sparse.sparse_rows().next().map(|row| like_dense(sparse, row..row + 1));
    first.is_some_and(|row| applies(cuda, &row) && suits_tensor_cores(&row))
}

/// Attends for the rows whose lists are read.
pub fn record_lists(cuda: &mut Cuda, sparse: &SparseAttention) -> Result<()> {
    // So many rows have two splits each.
    let most = WORKSPACE_BYTES / (2 * 4 * (sparse.output.width() + sparse.heads * PART_TAIL));
    for first in sparse.sparse_rows().step_by(most) {
        let rows = first..sparse.query.rows().min(first + most);
        let attention = like_dense(sparse, rows.clone());
        let splits = on_tensor_cores(cuda, &attention, Some((sparse.positions.slice(rows), sparse.entries.rows())))?;
        merge(cuda, &attention, splits)?;
    }
    Ok(())
}

fn merge(cuda: &mut Cuda, attention: &Attention, splits: usize) -> Result<()> {
    if splits == 1 {
        return Ok(());
    }
    let arguments = [
        ("parts", Pointer("const float", cuda.workspace)),
        ("output", Write(attention.output)),
        ("value_width", Word(attention.value_width())),
        ("splits", Word(splits)),
    ];
    let blocks = [attention.query.rows() * attention.heads, attention.value_width().div_ceil(128), 1];
    cuda.launch(&MERGE, Grid { blocks, threads: 512, shared_bytes: 0 }, &[&arguments])
}

/// The arguments of both kernels that attend.
fn context(cuda: &Cuda, attention: &Attention, span: usize) -> [Named<'static>; 7] {
    [
        ("query", Read(attention.query)),
        ("keys", Read(attention.keys)),
        ("parts", Pointer("float", cuda.workspace)),
        ("positions", Word(attention.keys.rows())),
        ("span", Word(span)),
        ("causal", Word(attention.causal.into())),
        ("scale", Number(attention.scale * std::f32::consts::LOG2_E)),
    ]
}

/// Whether it is MLA with so many heads and positions that arithmetic takes longer than reading.
fn suits_tensor_cores(attention: &Attention) -> bool {
    let (key_width, value_width) = (attention.key_width(), attention.value_width());
    (attention.key_heads, attention.values) == (1, attention.keys)
        && attention.keys.rows() >= FEWEST_LATENT_POSITIONS
        && attention.heads.is_multiple_of(LATENT_HEADS)
        && attention.heads <= 32 * LATENT_HEADS
        && matches!(value_width, 128 | 256 | 384 | 512)
        && key_width.is_multiple_of(16)
        && key_width <= value_width + 128
}

/// Returns the number of splits, which is two or more. `lists` are each row's positions, with the length of the cache.
fn on_tensor_cores(cuda: &mut Cuda, attention: &Attention, lists: Option<(Tensor, usize)>) -> Result<usize> {
    let (rows, bundles, positions) = (attention.query.rows(), attention.heads / LATENT_HEADS, attention.keys.rows());
    let span = positions.div_ceil((cuda.multiprocessors / (rows * bundles).max(1)).clamp(2, MOST_SPLITS));
    let span = span.next_multiple_of(16);
    let grid = Grid { blocks: [positions.div_ceil(span), bundles, rows], ..Grid::covering(0) };
    let widths = [("KEY_WIDTH", Constant(attention.key_width())), ("VALUE_WIDTH", Constant(attention.value_width()))];
    let lists = [
        ("IS_LISTED", Flag(lists.is_some())),
        ("lists", Words(lists.map(|(lists, _)| lists))),
        ("last", Word(lists.map_or(0, |(_, length)| length - 1))),
    ];
    cuda.launch(&LATENT, grid, &[&widths, &context(cuda, attention, span), &lists]).map(|()| grid.blocks[0])
}

/// Returns the number of splits. If that is one, the output has been written.
fn in_teams(cuda: &mut Cuda, attention: &Attention) -> Result<usize> {
    let Attention { query, keys, values, heads, key_heads, output, .. } = *attention;
    let (rows, positions, group) = (query.rows(), keys.rows(), heads / key_heads);
    let (key_width, value_width) = (attention.key_width(), attention.value_width());
    let lanes = (key_width / 8).next_power_of_two().clamp(4, 32);
    let (teams, key_quads) = (Grid::THREADS / lanes, key_width.div_ceil(4 * lanes));
    let is_latent = values == keys;
    let team_heads = if group.is_multiple_of(4) && (is_latent || key_quads <= 2) { 4 } else { 2 - group % 2 };

    // A short context is spread over all multiprocessors. On a long one, bundles of heads share what a block reads.
    let (bundles, blocks) = (heads / team_heads, cuda.multiprocessors * if key_quads <= 2 { 2 } else { 1 });
    let mut sharers = 1;
    while sharers < teams
        && (group / team_heads).is_multiple_of(2 * sharers)
        && rows * bundles * positions >= sharers * blocks * teams * FEWEST_POSITIONS
    {
        sharers *= 2;
    }
    let splits = (blocks / (rows * bundles / sharers).max(1)).clamp(1, MOST_SPLITS);
    let splits = splits.min(positions.div_ceil(teams / sharers * FEWEST_POSITIONS)).max(1);

    let arguments = [
        ("LANES", Constant(lanes)),
        ("HEADS", Constant(team_heads)),
        ("KEY_QUADS", Constant(key_quads)),
        ("VALUE_QUADS", Constant(value_width.div_ceil(4 * lanes))),
        ("AT_ONCE", Constant(2)),
        ("IS_LATENT", Flag(is_latent)),
        ("output", Write(output)),
        ("value_width", Word(value_width)),
        ("values", Read(values)),
        ("keys_width", Word(keys.width())),
        ("values_width", Word(values.width())),
        ("key_width", Word(key_width)),
        ("value_stride", Word(attention.value_stride())),
        ("heads", Word(heads)),
        ("group", Word(group)),
        ("sharers", Word(sharers)),
    ];
    let shared_bytes = 4 * teams * team_heads * (value_width + PART_TAIL);
    let grid = Grid { blocks: [splits, bundles / sharers, rows], threads: Grid::THREADS, shared_bytes };
    cuda.launch(&ATTEND, grid, &[&arguments, &context(cuda, attention, positions.div_ceil(splits))]).map(|()| splits)
}
