//! Attention of many rows, in one pass over the keys (Dao and others, 2022).
//!
//! A workgroup keeps the outputs of a tile of one head's queries in registers. The positions are taken in spans, a
//! launch for each, which bounds a workgroup's time and what must be bound or packed at once. Between spans, the output
//! holds the result so far, and the workspace what is needed to go on.

use dipper_ops::operations::Attention;
use dipper_ops::{Result, Tensor};

use super::linear::NARROW_TILE;
use super::{BUSY_WORKGROUPS, SCALING, TILES};
use crate::Gpu;
use crate::cooperative::Matrices;
use crate::kernel::Argument::{Constant, Halves, Number, ReadQuads, Tile, Word, Write, WriteArray, WriteQuads};
use crate::kernel::{Kernel, Named, is_aligned};
use crate::launch::Grid;

const COMMON: &str = include_str!("flash.wgsl");
const PACKING: &str = include_str!("flash_packing.wgsl");
static TILED: Kernel = Kernel { entry: "flash_tiled", sources: &[COMMON, include_str!("flash_tiled.wgsl")] };
static MEASURE: Kernel = Kernel { entry: "measure_heads", sources: &[SCALING, PACKING] };
static PACK: Kernel = Kernel { entry: "pack_heads", sources: &[SCALING, PACKING] };
static COOPERATIVE: Kernel =
    Kernel { entry: "flash_cooperative", sources: &[COMMON, SCALING, TILES, include_str!("flash_cooperative.wgsl")] };

/// The widest head whose outputs fit in registers.
const WIDEST_HEAD: usize = 128;
/// The queries, and the positions in a turn, of the plain kernel. Positions are packed in blocks of as many.
const BLOCK: usize = 64;
/// The most blocks in a span.
const MOST_BLOCKS: usize = 64;
/// The subgroups in a workgroup with cooperative matrices, which has as many tiles of queries.
const SUBGROUPS: usize = 4;

/// Whether the heads have a shape that these kernels take, and are better not divided by position.
pub fn suits(gpu: &Gpu, attention: &Attention) -> bool {
    let (rows, width) = (attention.query.rows(), attention.key_width());
    let fills_device = rows.div_ceil(BLOCK) * attention.heads >= BUSY_WORKGROUPS / 4;
    rows > NARROW_TILE
        && (fills_device || attention.keys.rows() <= 4 * Attention::BLOCK)
        && [attention.value_width(), attention.value_stride()] == [width; 2]
        && (4..=WIDEST_HEAD).contains(&width)
        && width.is_multiple_of(4)
        && [attention.query, attention.keys, attention.values, attention.output].into_iter().all(is_aligned)
        && most_rows(gpu, attention) > 0
}

/// The rows whose states fit in the workspace, after the scales of packed heads.
fn most_rows(gpu: &Gpu, attention: &Attention) -> usize {
    gpu.workspace.size().saturating_sub(scales(attention)) / (2 * attention.heads)
}

/// The room for the scales of keys and values: that of each head, then that of each of its blocks.
fn scales(attention: &Attention) -> usize {
    2 * attention.key_heads * (1 + MOST_BLOCKS)
}

pub fn record(gpu: &mut Gpu, attention: &Attention, matrices: Option<Matrices>) -> Result<()> {
    let Attention { query, keys, values, heads, key_heads, output, .. } = *attention;
    let width = attention.key_width();
    let packing = matrices.map(|matrices| Packing::new(gpu, attention, matrices)).filter(|packing| packing.span > 0);
    let longest = packing.map_or(MOST_BLOCKS * BLOCK, |packing| packing.span);
    for batch in gpu.batches(query.rows(), most_rows(gpu, attention), &[query]) {
        let (rows, positions) = (batch.rows.len(), attention.positions_seen(batch.rows.end - 1));
        for span in gpu.batches(positions, longest, &[keys.slice(0..positions)]) {
            let [keys, values] = [keys, values].map(|tensor| tensor.slice(span.rows.clone()));
            let arguments = [
                ("WIDTH", Constant(width)),
                ("query", ReadQuads(batch.of(query))),
                ("output", WriteQuads(batch.of(output))),
                ("workspace", Write(gpu.workspace)),
                ("first_state", Word(scales(attention))),
                ("rows", Word(rows)),
                ("heads", Word(heads)),
                ("key_heads", Word(key_heads)),
                ("first_position", Word(span.rows.start)),
                ("positions", Word(span.rows.len())),
                ("seen_by_first", Word(attention.positions_seen(batch.rows.start))),
                ("factor", Number(attention.scale * std::f32::consts::LOG2_E)),
            ];
            // Two products, at about half the rate of a plain one.
            let work = 4 * rows * heads * span.rows.len() * width;
            if let Some(packing) = packing {
                packing.attend(gpu, [keys, values], [rows, heads], work, &arguments)?;
            } else {
                let grid = Grid::new(rows.div_ceil(BLOCK) * heads, 2 * BLOCK).costing(rows, work);
                gpu.launch(&TILED, grid, &[&arguments, &[("keys", ReadQuads(keys)), ("values", ReadQuads(values))]])?;
            }
        }
    }
    Ok(())
}

/// How a span's keys and values are packed for cooperative matrices.
#[derive(Clone, Copy)]
struct Packing {
    matrices: Matrices,
    key_heads: usize,
    width: usize,
    /// The channels of a packed head, which the subgroups share evenly.
    padded: usize,
    /// The most positions, which are whole blocks.
    span: usize,
}

impl Packing {
    fn new(gpu: &Gpu, attention: &Attention, matrices: Matrices) -> Self {
        let (key_heads, width) = (attention.key_heads, attention.key_width());
        let padded = width.next_multiple_of(SUBGROUPS * matrices.tile);
        let span = (gpu.packed.size() / (key_heads * padded)).min(MOST_BLOCKS * BLOCK) / BLOCK * BLOCK;
        Self { matrices, key_heads, width, padded, span }
    }

    fn attend(
        self,
        gpu: &mut Gpu,
        [keys, values]: [Tensor; 2],
        [rows, heads]: [usize; 2],
        work: usize,
        common: &[Named],
    ) -> Result<()> {
        let (Matrices { tile, subgroup }, packed) = (self.matrices, gpu.buffer_of(gpu.packed));
        let blocks = keys.rows().div_ceil(BLOCK);
        let layout = [("BLOCK", Constant(BLOCK)), ("PADDED", Constant(self.padded)), ("blocks", Word(blocks))];
        let arguments = [
            ("TILE", Constant(tile)),
            ("WIDTH", Constant(self.width)),
            ("keys", ReadQuads(keys)),
            ("values", ReadQuads(values)),
            ("packed", WriteArray(&packed)),
            ("workspace", Write(gpu.workspace)),
            ("key_heads", Word(self.key_heads)),
            ("positions", Word(keys.rows())),
        ];
        for kernel in [&MEASURE, &PACK] {
            gpu.launch(kernel, Grid::new(2 * self.key_heads * blocks, Grid::THREADS), &[&layout, &arguments])?;
        }

        let arguments = [
            ("TILE", Tile(tile)),
            ("SUBGROUP", Constant(subgroup)),
            ("SUBGROUPS", Constant(SUBGROUPS)),
            ("DEPTH_TILES", Constant(self.width.div_ceil(tile))),
            ("packed", Halves(&packed)),
        ];
        let grid = Grid::new(rows.div_ceil(SUBGROUPS * tile) * heads, SUBGROUPS * subgroup);
        gpu.launch(&COOPERATIVE, grid.costing(rows, self.matrices.cost(work)), &[common, &layout, &arguments])
    }
}
