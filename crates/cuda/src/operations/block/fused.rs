//! Hopper's products, with the pass that would follow each done in its registers.

use std::ops::Range;

use dipper_ops::Result;
use dipper_ops::operations::{Branch, Gates, Projection, Qkv, SelfAttention};

use super::self_attention::{head_arguments, pairs};
use super::{PIECE, PIECES};
use crate::Cuda;
use crate::blas::Operand;
use crate::kernel::Argument::{Constant, Optional, Pointer, Read, Word, Words, Write};
use crate::kernel::{Kernel, Named};
use crate::launch::Grid;
use crate::operations::flash::HeadRows;
use crate::tensor_map::{BOX_COLUMNS, TensorMap};

/// The rows of a tile's input.
const TILE_ROWS: usize = 128;
/// The rows of each of a tile's two panels of weights, unless narrower ones fill the GPU better.
const PANEL_ROWS: usize = 128;
/// The blocks that share a part of their tiles.
const CLUSTER: usize = 2;

const HOPPER: &str = include_str!("../../hopper.cuh");
const FUSED: &str = include_str!("fused.cuh");
static EXPAND: Kernel =
    Kernel { entry: "expand_hopper", sources: &[HOPPER, PIECES, FUSED, include_str!("fused_expand.cu")] };
static HEADS: Kernel =
    Kernel { entry: "heads_hopper", sources: &[HOPPER, PIECES, FUSED, include_str!("fused_heads.cu")] };
static LEAVE: Kernel =
    Kernel { entry: "leave_hopper", sources: &[HOPPER, PIECES, FUSED, include_str!("fused_leave.cu")] };

/// Whether a chunk of so many rows takes them.
pub fn applies(cuda: &Cuda, rows: usize) -> bool {
    cuda.architecture.is_hopper() && rows > TILE_ROWS
}

/// Whether heads and projections end where panels do, and each lane holds both channels of its pairs.
pub fn makes_heads(half: &SelfAttention) -> bool {
    [64, 128].contains(&half.head_width)
        && pairs(half).is_multiple_of(PIECE)
        && half.heads.iter().all(|heads| heads.width().is_multiple_of(PANEL_ROWS))
}

/// How a product is cut up.
#[derive(Clone, Copy)]
struct Tiling {
    rows: usize,
    panel_rows: usize,
    /// The tiles along the outputs.
    across: usize,
}

impl Tiling {
    /// Of those with such panels, the one whose last wave ends first. All give the same bits.
    fn best(cuda: &Cuda, rows: usize, outputs: usize, panels: &[usize]) -> Self {
        /// What a tile costs beside its products, in rows of a panel.
        const OVERHEAD: usize = 16;
        let all = panels.iter().map(|&panel_rows| Self { rows, panel_rows, across: outputs.div_ceil(2 * panel_rows) });
        let waves = |tiling: &Self| tiling.pairs().div_ceil(cuda.multiprocessors / CLUSTER);
        all.min_by_key(|tiling| waves(tiling) * (tiling.panel_rows + OVERHEAD)).expect("there are panels")
    }

    /// The pairs of tiles.
    fn pairs(self) -> usize {
        (self.rows.div_ceil(TILE_ROWS) * self.across).div_ceil(CLUSTER)
    }

    fn map(self, cuda: &mut Cuda, Projection { weights, .. }: Projection) -> Result<TensorMap> {
        TensorMap::new(cuda.operand(weights)?, [weights.rows, 1, weights.columns], weights.columns, self.panel_rows)
    }

    fn launch(self, cuda: &mut Cuda, kernel: &'static Kernel, input: Operand, lists: [&[Named]; 2]) -> Result<()> {
        let map = TensorMap::new(input, [self.rows, 1, input.stride], input.stride, TILE_ROWS / CLUSTER)?;
        // Each stage has two barriers.
        let stage_bytes = (TILE_ROWS + 2 * self.panel_rows) * 2 * BOX_COLUMNS + 16;
        let stages = cuda.architecture.shared_bytes / stage_bytes;
        let arguments = [
            ("PANEL_ROWS", Constant(self.panel_rows)),
            ("STAGES", Constant(stages)),
            ("CLUSTER", Constant(CLUSTER)),
            ("input", map.argument()),
            ("rows", Word(self.rows)),
            ("columns", Word(input.stride)),
            ("tile_pairs", Word(self.pairs())),
            ("across", Word(self.across)),
        ];
        let blocks = CLUSTER * self.pairs().min(cuda.multiprocessors / CLUSTER);
        let grid = Grid::new(blocks, 384).with_shared(stages * stage_bytes);
        cuda.launch(kernel, grid, &[&arguments, lists[0], lists[1]])
    }
}

/// `output = silu(gate) ⊙ up`
pub fn expand(cuda: &mut Cuda, layers: [Projection; 2], rows: usize, input: Operand, output: Operand) -> Result<()> {
    let tiling = Tiling::best(cuda, rows, 2 * output.stride, &[PANEL_ROWS]);
    let (gate, up) = (tiling.map(cuda, layers[0])?, tiling.map(cuda, layers[1])?);
    let arguments = [
        ("gate", gate.argument()),
        ("up", up.argument()),
        ("gate_bias", Optional(layers[0].bias)),
        ("up_bias", Optional(layers[1].bias)),
        ("output", Pointer("u16", output.address)),
        ("width", Word(output.stride)),
    ];
    tiling.launch(cuda, &EXPAND, input, [&arguments, &[]])
}

/// Makes a chunk's queries, keys and values.
pub fn make_heads(
    cuda: &mut Cuda,
    half: &SelfAttention,
    rows: Range<usize>,
    input: Operand,
    targets: [HeadRows; 3],
) -> Result<()> {
    let layers = match half.qkv {
        Qkv::Apart(projections) => projections,
        Qkv::Interleaved(projection) => [projection; 3],
    };
    let tiling = Tiling::best(cuda, rows.len(), half.heads.iter().map(|heads| heads.width()).sum(), &[PANEL_ROWS]);
    let (query, key, value) =
        (tiling.map(cuda, layers[0])?, tiling.map(cuda, layers[1])?, tiling.map(cuda, layers[2])?);
    let arguments = [
        ("WIDTH", Constant(half.head_width)),
        ("PAIRS", Constant(pairs(half))),
        ("query", query.argument()),
        ("key", key.argument()),
        ("value", value.argument()),
        ("is_interleaved", Word(matches!(half.qkv, Qkv::Interleaved(_)).into())),
    ];
    let shared = head_arguments(cuda, half, rows, targets);
    tiling.launch(cuda, &HEADS, input, [&arguments, &shared])
}

/// Projects a chunk's `result` and adds it to the residual stream.
pub fn leave(cuda: &mut Cuda, branch: &Branch, gates: Gates, rows: Range<usize>, result: Operand) -> Result<()> {
    let tiling = Tiling::best(cuda, rows.len(), branch.hidden.width(), &[PANEL_ROWS, 112, 104, 96]);
    let weights = tiling.map(cuda, branch.output)?;
    let arguments = [
        ("weights", weights.argument()),
        ("bias", Optional(branch.output.bias)),
        ("gates", Read(gates.table)),
        ("choices", Words(gates.choices.map(|choices| choices.slice(rows.clone())))),
        ("hidden", Write(branch.hidden.slice(rows))),
        ("width", Word(branch.hidden.width())),
    ];
    tiling.launch(cuda, &LEAVE, result, [&arguments, &[]])
}
