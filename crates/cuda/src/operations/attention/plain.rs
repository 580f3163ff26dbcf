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

/// The queries of a small tile and of a large one.
const QUERIES: [usize; 2] = [4, 16];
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
    let tile = QUERIES[usize::from(queries / key_heads > 2 * QUERIES[0])];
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
            ("SPLIT", Flag(is_split)),
            ("query", Read(query)),
            ("keys", Read(keys)),
            ("values", Read(values)),
            ("key_heads", Word(key_heads)),
            ("key_width", Word(attention.key_width())),
            ("value_stride", Word(attention.value_stride())),
            ("scale", Number(scale)),
        ];
        let grid = Grid { blocks: [tiles, if is_split { count } else { 1 }, 1], ..Grid::new(1, Grid::THREADS) };
        cuda.launch(&ATTEND, grid, &[&common, &arguments])?;
        if is_split {
            let carried = [("carried", Pointer("float", cuda.workspace))];
            cuda.launch(&MERGE, Grid::new(queries, Grid::THREADS), &[&common, &carried])?;
        }
    }
    Ok(())
}
