//! Attention for a few rows, whose work lies in the length of the context, so that is what the blocks divide.

use dipper_ops::Result;
use dipper_ops::operations::Attention;

use crate::Cuda;
use crate::kernel::Argument::{Constant, Flag, Number, Pointer, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::operations::vector::{MOST_TOKENS, is_in_quads};

const PARTS: &str = include_str!("parts.cuh");
static ATTEND: Kernel = Kernel { entry: "attend_split", sources: &[PARTS, include_str!("split.cu")] };
static MERGE: Kernel = Kernel { entry: "merge_splits", sources: &[PARTS, include_str!("merge.cu")] };

/// The widest key whose heads fit in a warp's registers.
const WIDEST: usize = 640;
/// `PART_TAIL` in `parts.cuh`.
const PART_TAIL: usize = 4;
/// The fewest positions that are worth a team's while, given that splits must be merged.
const FEWEST_POSITIONS: usize = 8;
/// The most splits, which one thread merges.
const MOST_SPLITS: usize = 64;

pub fn applies(cuda: &Cuda, attention: &Attention) -> bool {
    let Attention { query, keys, values, output, .. } = *attention;
    let widths = [attention.key_width(), attention.value_width(), attention.value_stride()];
    query.rows() <= MOST_TOKENS
        && attention.heads < 1 << 16
        && (4..=WIDEST).contains(&widths[0])
        && (4..=widths[0]).contains(&widths[1])
        && widths.iter().all(|width| width.is_multiple_of(4))
        && is_in_quads(cuda, [query, keys, values, output])
}

pub fn record(cuda: &mut Cuda, attention: &Attention) -> Result<()> {
    let Attention { query, keys, values, heads, key_heads, scale, causal, output } = *attention;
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

    let both =
        [("parts", Pointer("float", cuda.workspace)), ("output", Write(output)), ("value_width", Word(value_width))];
    let arguments = [
        ("LANES", Constant(lanes)),
        ("HEADS", Constant(team_heads)),
        ("KEY_QUADS", Constant(key_quads)),
        ("VALUE_QUADS", Constant(value_width.div_ceil(4 * lanes))),
        ("AT_ONCE", Constant(2)),
        ("IS_LATENT", Flag(is_latent)),
        ("query", Read(query)),
        ("keys", Read(keys)),
        ("values", Read(values)),
        ("keys_width", Word(keys.width())),
        ("values_width", Word(values.width())),
        ("key_width", Word(key_width)),
        ("value_stride", Word(attention.value_stride())),
        ("heads", Word(heads)),
        ("group", Word(group)),
        ("sharers", Word(sharers)),
        ("positions", Word(positions)),
        ("span", Word(positions.div_ceil(splits))),
        ("causal", Word(causal.into())),
        ("scale", Number(scale * std::f32::consts::LOG2_E)),
    ];
    let shared_bytes = 4 * teams * team_heads * (value_width + PART_TAIL);
    let grid = Grid { blocks: [splits, bundles / sharers, rows], threads: Grid::THREADS, shared_bytes };
    cuda.launch(&ATTEND, grid, &[&both, &arguments])?;
    if splits > 1 {
        cuda.launch(&MERGE, Grid::new(rows * heads, 128), &[&both, &[("splits", Word(splits))]])?;
    }
    Ok(())
}
