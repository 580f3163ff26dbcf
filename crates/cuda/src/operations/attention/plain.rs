//! Attention in the reference's order.
//!
//! A block of threads takes a tile of the queries that share a key head. With tiles enough to fill the device, it goes
//! through the blocks of positions by itself. Otherwise those run side by side, and a second kernel merges them.

use dipper_ops::Result;
use dipper_ops::operations::Attention;

use crate::driver::Address;
use crate::kernel::Argument::{Constant, Flag, Number, Pointer, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::{Cuda, WORKSPACE_BYTES};

/// The queries of a tile, and the room that they take side by side, which spreads lanes over the banks.
const SMALL_TILE: (usize, usize) = (4, 4);
const LARGE_TILE: (usize, usize) = (16, 20);
/// The widest keys for which a large tile fits in every architecture's shared memory.
const LARGE_TILE_WIDTH: usize = 896;
/// The most blocks along a grid's y.
const MOST_BLOCKS: usize = 65_535;

const SOFTMAX: &str = include_str!("plain.cuh");
static ATTEND: Kernel = Kernel { entry: "attend", sources: &[SOFTMAX, include_str!("plain.cu")] };
static MERGE: Kernel = Kernel { entry: "merge_blocks", sources: &[SOFTMAX, include_str!("plain_merge.cu")] };

pub fn record(cuda: &mut Cuda, attention: &Attention) -> Result<()> {
    let &Attention { query, keys, values, heads, key_heads, scale, causal, output } = attention;
    let (queries, blocks) = (query.rows() * heads, keys.rows().div_ceil(Attention::BLOCK));
    if output.size() == 0 {
        return Ok(());
    }
    let is_large = queries / key_heads > 2 * SMALL_TILE.0 && attention.key_width() <= LARGE_TILE_WIDTH;
    let (tile, spacing) = if is_large { LARGE_TILE } else { SMALL_TILE };
    let tiles = key_heads * (queries / key_heads).div_ceil(tile);
    // The workspace holds each query's softmax so far, then for each block of a pass its softmax and its sums.
    let (carried_bytes, block_bytes) = (8 * queries, 4 * queries * (2 + attention.value_width()));
    let room = (WORKSPACE_BYTES.saturating_sub(carried_bytes) / block_bytes).min(MOST_BLOCKS);
    let is_split = tiles < 2 * cuda.multiprocessors && room > 0;

    let pass = if is_split { room } else { blocks };
    for first in (0..blocks).step_by(pass) {
        let count = pass.min(blocks - first);
        let common = [
            ("output", Write(output)),
            ("partials", Pointer("float", cuda.workspace + carried_bytes as Address)),
            ("rows", Word(query.rows())),
            ("positions", Word(keys.rows())),
            ("heads", Word(heads)),
            ("value_width", Word(attention.value_width())),
            ("causal", Word(causal.into())),
            ("first_block", Word(first)),
            ("blocks", Word(count)),
        ];
        let arguments = [
            ("QUERIES", Constant(tile)),
            ("SPACING", Constant(spacing)),
            ("SPLIT", Flag(is_split)),
            ("query", Read(query)),
            ("keys", Read(keys)),
            ("values", Read(values)),
            ("key_heads", Word(key_heads)),
            ("key_width", Word(attention.key_width())),
            ("value_stride", Word(attention.value_stride())),
            ("scale", Number(scale)),
        ];
        let blocks = [tiles, if is_split { count } else { 1 }, 1];
        let grid = Grid { blocks, threads: Grid::THREADS, shared_bytes: 4 * spacing * attention.key_width() };
        cuda.launch(&ATTEND, grid, &[&common, &arguments])?;
        if is_split {
            let carried = [("carried", Pointer("float", cuda.workspace))];
            cuda.launch(&MERGE, Grid::new(queries, Grid::THREADS), &[&common, &carried])?;
        }
    }
    Ok(())
}
