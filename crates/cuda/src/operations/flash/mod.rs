//! Flash attention in BF16, for many rows and heads of up to 128 channels.

use dipper_ops::Result;
use dipper_ops::operations::Attention;

use super::round::{PIECE, Round};
use crate::blas::{Element, Operand};
use crate::kernel::Argument::{Constant, Flag, Pointer, Word};
use crate::kernel::{Kernel, Named};
use crate::launch::Grid;
use crate::tensor_map::{BOX_COLUMNS, TensorMap};
use crate::{Cuda, WORKSPACE_BYTES};

/// The most channels of a head.
pub const WIDEST_HEAD: usize = 128;
/// Fewer rows would leave most of a tile empty, and keep f32.
const FEWEST_ROWS: usize = 33;
/// The rows of a block's tile.
const TILE_ROWS: usize = 128;
/// The part of the workspace that takes rounded keys, and the one that takes values. Queries have the rest.
const KEY_BYTES: usize = WORKSPACE_BYTES / 8 * 3;

const PIECES: &str = include_str!("../pieces.cuh");
const SOFTMAX: &str = include_str!("softmax.cuh");
static PORTABLE: Kernel = Kernel { entry: "flash", sources: &[PIECES, SOFTMAX, include_str!("portable.cu")] };
static HOPPER: Kernel = Kernel {
    entry: "flash_hopper",
    sources: &[include_str!("../../hopper.cuh"), PIECES, SOFTMAX, include_str!("hopper.cu")],
};

/// Aligned rows of heads in BF16, each padded to whole pieces.
#[derive(Clone, Copy, Debug)]
pub struct HeadRows {
    pub rows: Operand,
    /// The distance between heads.
    pub head_stride: usize,
}

/// [`Attention`] on rounded values.
#[derive(Clone, Copy, Debug)]
pub struct Flash {
    /// The queries, which hold the factor [`query_factor`], the keys and the values.
    pub inputs: [HeadRows; 3],
    /// In f32; or in BF16, if it is aligned and its heads are whole pieces.
    pub output: Operand,
    pub rows: usize,
    pub positions: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub width: usize,
    pub causal: bool,
}

/// What queries are multiplied by before they are rounded, so that their scores are powers of two.
pub fn query_factor(scale: f32) -> f32 {
    scale * std::f32::consts::LOG2_E
}

impl Flash {
    pub fn launch(&self, cuda: &mut Cuda) -> Result<()> {
        if cuda.architecture.is_hopper() { self.launch_hopper(cuda) } else { self.launch_portable(cuda) }
    }

    /// What `softmax.cuh` reads, for rows in so many groups.
    fn arguments(&self, groups: usize) -> [Named<'static>; 10] {
        [
            ("ROUNDS", Flag(self.output.element == Element::Bf16)),
            ("output", Pointer("void", self.output.address)),
            ("output_stride", Word(self.output.stride)),
            ("rows", Word(self.rows)),
            ("positions", Word(self.positions)),
            ("reach", Word(if self.causal { self.positions - self.rows + 1 } else { self.positions })),
            ("heads", Word(self.heads)),
            ("sharers", Word(self.heads / self.key_heads)),
            ("width", Word(self.width)),
            ("groups", Word(groups)),
        ]
    }

    fn launch_portable(&self, cuda: &mut Cuda) -> Result<()> {
        let channels = [64, 80].into_iter().find(|channels| self.width <= *channels).unwrap_or(WIDEST_HEAD);
        let shared_bytes = |keys: usize| (TILE_ROWS + 2 * keys) * 2 * channels.next_power_of_two();
        // Two blocks on a multiprocessor fill each other's pauses.
        let keys_at_once = if 2 * shared_bytes(64) <= cuda.architecture.shared_bytes { 64 } else { 32 };
        let ([queries, keys, values], groups) = (self.inputs, self.rows.div_ceil(TILE_ROWS));
        let arguments = [
            ("CHANNELS", Constant(channels)),
            ("KEYS", Constant(keys_at_once)),
            ("queries", Pointer("const u16", queries.rows.address)),
            ("keys", Pointer("const u16", keys.rows.address)),
            ("values", Pointer("const u16", values.rows.address)),
            ("query_stride", Word(queries.rows.stride)),
            ("key_stride", Word(keys.rows.stride)),
            ("value_stride", Word(values.rows.stride)),
            ("query_head_stride", Word(queries.head_stride)),
            ("key_head_stride", Word(keys.head_stride)),
            ("value_head_stride", Word(values.head_stride)),
        ];
        let grid = Grid::new(self.heads * groups, 128).with_shared(shared_bytes(keys_at_once));
        cuda.launch(&PORTABLE, grid, &[&arguments, &self.arguments(groups)])
    }

    fn launch_hopper(&self, cuda: &mut Cuda) -> Result<()> {
        const KEYS: usize = 128;
        const STAGES: usize = 2;
        let channels = self.width.next_multiple_of(BOX_COLUMNS);
        let groups = self.rows.div_ceil(TILE_ROWS);
        let map = |part: usize, rows, heads, box_rows| {
            let HeadRows { rows: values, head_stride } = self.inputs[part];
            TensorMap::new(values, [rows, heads, self.width.next_multiple_of(PIECE)], head_stride, box_rows)
        };
        let queries = map(0, self.rows, self.heads, TILE_ROWS)?;
        let [keys, values] = [1, 2].map(|part| map(part, self.positions, self.key_heads, KEYS));
        let (keys, values) = (keys?, values?);
        let arguments = [
            ("CHANNELS", Constant(channels)),
            ("KEYS", Constant(KEYS)),
            ("STAGES", Constant(STAGES)),
            ("queries", queries.argument()),
            ("keys", keys.argument()),
            ("values", values.argument()),
        ];
        let blocks = (self.heads * groups).min(cuda.multiprocessors);
        let shared_bytes = (TILE_ROWS + 2 * STAGES * KEYS) * 2 * channels + 16 * (2 * STAGES + 1);
        cuda.launch(&HOPPER, Grid::new(blocks, 384).with_shared(shared_bytes), &[&arguments, &self.arguments(groups)])
    }
}

/// How many key heads, and how many rows of their queries, the workspace takes at once.
fn portions(attention: &Attention) -> [usize; 2] {
    let head_bytes = 2 * attention.key_width().next_multiple_of(PIECE);
    let query_heads = (WORKSPACE_BYTES - 2 * KEY_BYTES) / head_bytes / (attention.heads / attention.key_heads);
    let key_heads = (KEY_BYTES / head_bytes / attention.keys.rows()).min(attention.key_heads);
    let key_heads = key_heads.min((query_heads / attention.query.rows()).max(1));
    [key_heads, query_heads / key_heads.max(1)]
}

/// Whether it serves an operation.
pub fn applies(attention: &Attention) -> bool {
    attention.query.rows() >= FEWEST_ROWS
        && (1..=WIDEST_HEAD).contains(&attention.key_width())
        && attention.value_width() == attention.key_width()
        && !portions(attention).contains(&0)
}

/// Rounds the operation's inputs into the workspace, and attends.
pub fn record(cuda: &mut Cuda, attention: &Attention) -> Result<()> {
    let &Attention { query, keys, values, output, causal, .. } = attention;
    let (width, sharers, all_rows) = (attention.key_width(), attention.heads / attention.key_heads, query.rows());
    let ([heads_at_once, rows_at_once], all_positions) = (portions(attention), keys.rows());
    let [query, keys, values, output] =
        [query, keys, values, output].map(|each| Operand::f32(cuda.address(each), each.width()));
    let round = |cuda: &mut Cuda, input, [rows, heads]: [usize; 2], head_stride, factor, offset: usize| {
        let output = cuda.workspace + offset as u64;
        let rows = Round { input, shape: [rows, heads, width], head_stride, factor, output }.launch(cuda);
        rows.map(|rows| HeadRows { rows, head_stride: width.next_multiple_of(PIECE) })
    };
    for key_head in (0..attention.key_heads).step_by(heads_at_once) {
        let (key_heads, stride) = (heads_at_once.min(attention.key_heads - key_head), attention.value_stride());
        let keys = round(cuda, keys.at(0, key_head * width), [all_positions, key_heads], width, 1.0, 0)?;
        let values = round(cuda, values.at(0, key_head * stride), [all_positions, key_heads], stride, 1.0, KEY_BYTES)?;
        for first in (0..all_rows).step_by(rows_at_once) {
            let (rows, heads) = (rows_at_once.min(all_rows - first), key_heads * sharers);
            let [query, output] = [query, output].map(|each| each.at(first, key_head * sharers * width));
            let queries = round(cuda, query, [rows, heads], width, query_factor(attention.scale), 2 * KEY_BYTES)?;
            let positions = attention.positions_seen(first + rows - 1);
            let inputs = [queries, keys, values];
            Flash { inputs, output, rows, positions, heads, key_heads, width, causal }.launch(cuda)?;
        }
    }
    Ok(())
}
