//! Experts for many rows, on tensor cores: the choices are sorted on the device, and each expert multiplies its rows
//! as a group.
//!
//! Streamed experts come in one call each, with the same input and choices. Only the first call sorts and rounds.

use dipper_ops::operations::Experts;
use dipper_ops::{Operation, Result, Tensor};

use crate::driver::Address;
use crate::kernel::Argument::{Constant, Flag, Pointer, Stack, Value, Word, Words, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::operations::activation_bytes;
use crate::operations::tiles::{self, Tile, WARPGROUP_TOKENS};
use crate::{Cuda, WORKSPACE_BYTES};

/// The ids that are sorted. Kimi K3 has 896.
const MOST_EXPERTS: usize = 4096;
/// The smallest tile.
const FEWEST_TOKENS: usize = 32;

static SORT: Kernel = Kernel { entry: "sort_choices", sources: &[include_str!("sort.cu")] };
static GROUPED: [Kernel; 2] = tiles::tiled_kernels!("experts_grouped", include_str!("grouped.cu"));

/// Says that the workspace holds a call's sorted choices and rounded input.
#[derive(Clone, Copy, PartialEq)]
pub struct Sorted {
    tensors: [Tensor; 4],
    count: usize,
}

impl Sorted {
    fn of(experts: &Experts) -> Self {
        Self { tensors: [experts.input, experts.choices, experts.scratch, experts.output], count: experts.gate.count }
    }

    /// Whether it is still true after `operation`, and of use to it.
    pub fn serves(&self, operation: &Operation) -> bool {
        matches!(operation, Operation::Experts(experts) if *self == Self::of(experts) && applies(experts))
    }
}

/// Where things are in the workspace, in bytes.
struct Layout {
    tiles: usize,
    pairs: usize,
    input: usize,
}

impl Layout {
    /// The start of each expert's tiles comes first.
    fn of(experts: &Experts) -> Self {
        let count = experts.choices.size();
        let tiles = (4 * (MOST_EXPERTS + 1)).next_multiple_of(256);
        let pairs = tiles + 16 * (MOST_EXPERTS + count / FEWEST_TOKENS);
        Self { tiles, pairs, input: (pairs + 4 * count).next_multiple_of(256) }
    }
}

/// Whether the rounded input fits in the half of the scratch that the inner values leave, as it does if several
/// experts are chosen. Steps of any length then have room.
fn scratch_holds_input(experts: &Experts) -> bool {
    experts.input.size() + 128 <= experts.scratch.size()
}

/// Whether it serves a call.
pub fn applies(experts: &Experts) -> bool {
    let input_bytes = if scratch_holds_input(experts) { 0 } else { 2 * experts.input.size() };
    experts.input.rows() > 8
        && tiles::suits(experts.gate)
        && tiles::suits(experts.down)
        && experts.first.saturating_add(experts.gate.count) <= MOST_EXPERTS
        && Layout::of(experts).input + input_bytes <= WORKSPACE_BYTES
}

/// The tiles of the gated half and of the other. Only the device knows how many rows each expert has.
fn choose_tiles(cuda: &Cuda, experts: &Experts) -> [Tile; 2] {
    let (rows, count) = (experts.input.rows(), experts.gate.count);
    let is_hopper = cuda.architecture.is_hopper();
    let tile = |tokens, rows, teams, most_stages| Tile { tokens, rows, teams, most_stages };
    let [gated, down] = if count == 1 {
        // A lone expert is taken to be one of as many as Kimi K3 has. It must fill the card with small tiles.
        match rows / 56 {
            ..=24 => [tile(FEWEST_TOKENS, 64, 2, 4); 2],
            _ if !is_hopper => [tile(64, 128, 2, 4), tile(64, 64, 2, 4)],
            25..=70 => [tile(WARPGROUP_TOKENS, 64, 2, 7); 2],
            _ => [tile(2 * WARPGROUP_TOKENS, 64, 2, 4), tile(WARPGROUP_TOKENS, 64, 2, 7)],
        }
    } else {
        match experts.choices.size() / count {
            ..=24 => [tile(FEWEST_TOKENS, 64, 1, 4); 2],
            _ if !is_hopper => [tile(64, 128, 1, 4); 2],
            25..=70 => [tile(WARPGROUP_TOKENS, 256, 1, 4); 2],
            _ => [tile(2 * WARPGROUP_TOKENS, 256, 1, 4); 2],
        }
    };
    [gated.fitted(cuda, experts.gate.format), down.fitted(cuda, experts.down.format)]
}

pub fn record(cuda: &mut Cuda, experts: &Experts) -> Result<()> {
    let &Experts { input, choices, first, gate, up, down, activation, scratch, output } = experts;
    let (layout, halves @ [Tile { tokens, .. }, _]) = (Layout::of(experts), choose_tiles(cuda, experts));
    let inner = cuda.address(scratch).next_multiple_of(128);
    let rounded = match scratch_holds_input(experts) {
        true => inner + 2 * scratch.size() as Address,
        false => cuda.workspace + layout.input as Address,
    };
    let order = [
        ("tile_starts", Pointer("u32", cuda.workspace)),
        ("tiles", Pointer("uint4", cuda.workspace + layout.tiles as Address)),
        ("pairs", Pointer("u32", cuda.workspace + layout.pairs as Address)),
    ];
    if cuda.sorted.is_none() {
        const THREADS: usize = 512;
        let arguments = [
            ("EXPERTS", Constant(MOST_EXPERTS)),
            ("choices", Words(Some(choices))),
            ("count", Word(choices.size())),
            ("tokens", Word(tokens)),
        ];
        cuda.launch(&SORT, Grid::new(1, THREADS).with_shared(4 * (MOST_EXPERTS + 2 * THREADS)), &[&order, &arguments])?;
        tiles::arrange(cuda, input, rounded)?;
        cuda.sorted = Some(Sorted::of(experts));
    }

    let most_tiles = (gate.count * input.rows().div_ceil(tokens)).min(gate.count + choices.size() / tokens);
    // A wait for its copy between the halves would keep them from overlapping.
    cuda.stacks.acquire(down, &cuda.stream)?;
    for (is_gated, tile, weights, second) in [(true, halves[0], gate, up), (false, halves[1], down, down)] {
        let arguments = [
            ("GATED", Flag(is_gated)),
            ("PARTS", Constant(tokens / tile.tokens)),
            ("weights", Stack(weights)),
            ("second", Stack(second)),
            ("input", Pointer("const u16", rounded)),
            ("inner", Pointer("u16", inner)),
            ("output", Write(output)),
            ("first", Word(first)),
            ("chosen", Word(choices.width())),
            ("activation", Value("Activation", 4, &activation_bytes(activation))),
        ];
        let items = most_tiles
            * (tokens / tile.tokens)
            * weights.rows.div_ceil(if is_gated { tile.rows / 2 } else { tile.rows });
        // A lone expert has far fewer tiles than it might, and idle blocks take time too.
        let blocks = if gate.count == 1 { items.min(cuda.multiprocessors) } else { items };
        let (kernel, grid, constants) = tile.prepare(cuda, &GROUPED, weights.format, blocks);
        cuda.launch(kernel, grid, &[&constants, &order, &arguments])?;
    }
    Ok(())
}
