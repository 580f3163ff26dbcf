//! What products share whose weights are decoded in registers: see `tile.cuh`.

use dipper_ops::{Format, Result, Tensor, Weights};

use crate::Cuda;
use crate::driver::Address;
use crate::kernel::Argument::{Constant, Long, Pointer, Read};
use crate::kernel::{Kernel, Named};
use crate::launch::Grid;

/// The columns in a stage.
const STEP: usize = 128;
/// The tokens of one warpgroup product.
pub const WARPGROUP_TOKENS: usize = 80;

static ARRANGE: Kernel = Kernel { entry: "arrange_inputs", sources: &[include_str!("arrange.cu")] };

/// A kernel that multiplies tiles, in its portable form and in Hopper's.
macro_rules! tiled_kernels {
    ($entry:literal, $source:expr) => {{
        use $crate::operations::tiles::{CODES, HOPPER, PORTABLE, TILE};
        [
            Kernel { entry: $entry, sources: &[CODES, PORTABLE, TILE, $source] },
            Kernel { entry: $entry, sources: &[CODES, HOPPER, TILE, $source] },
        ]
    }};
}
pub(super) use tiled_kernels;

pub const CODES: &str = include_str!("codes.cuh");
pub const PORTABLE: &str = include_str!("portable.cuh");
pub const HOPPER: &str = concat!(include_str!("../../hopper.cuh"), include_str!("hopper.cuh"));
pub const TILE: &str = include_str!("tile.cuh");

/// Whether tiles can read these weights.
pub fn suits(weights: Weights) -> bool {
    weights.format != Format::F32 && weights.columns.is_multiple_of(STEP)
}

/// Writes `input` to `output` as tiles read it, in two bytes a value.
pub fn arrange(cuda: &mut Cuda, input: Tensor, output: Address) -> Result<()> {
    let pieces = input.size() / 8;
    let arguments = [("input", Read(input)), ("output", Pointer("u16", output)), ("pieces", Long(pieces))];
    cuda.launch(&ARRANGE, Grid::covering(pieces), &[&arguments])
}

/// A block's share of a product. Behind its stages, shared memory has a word for each token.
#[derive(Clone, Copy)]
pub struct Tile {
    /// A multiple of [`WARPGROUP_TOKENS`] takes Hopper's instructions.
    pub tokens: usize,
    /// Each multiplies 16 rows of weights.
    pub warps: usize,
    stages: usize,
    stage_bytes: usize,
}

impl Tile {
    /// One with as many stages as fit, or fewer warps if too few do.
    pub fn new(cuda: &Cuda, format: Format, tokens: usize, warps: usize) -> Self {
        let most_stages = crate::operations::tiles::tuned(0, 4);
        let panel_bytes = format.code_bytes(16, STEP) + 256;
        let stage_bytes = 2 * STEP * tokens + warps * panel_bytes;
        let stages = ((cuda.architecture.shared_bytes - 4 * tokens) / stage_bytes).min(most_stages);
        let tile = Self { tokens, warps, stages, stage_bytes };
        if stages < 2 + usize::from(tile.has_warpgroups()) { Self::new(cuda, format, tokens, warps / 2) } else { tile }
    }

    fn has_warpgroups(self) -> bool {
        self.tokens.is_multiple_of(WARPGROUP_TOKENS)
    }

    /// Launches the form of a kernel that suits it.
    pub fn launch(
        self,
        cuda: &mut Cuda,
        forms: &'static [Kernel; 2],
        blocks: usize,
        arguments: &[Named],
    ) -> Result<()> {
        let constants =
            [("TOKENS", Constant(self.tokens)), ("STAGES", Constant(self.stages)), ("FENCE", Constant(tuned(6, 1)))];
        let grid = Grid::new(blocks, 32 * self.warps).with_shared(self.stages * self.stage_bytes + 4 * self.tokens);
        cuda.launch(&forms[usize::from(self.has_warpgroups())], grid, &[&constants, arguments])
    }
}

// TUNING
pub fn tuned(index: usize, default: usize) -> usize {
    std::env::var(["P0", "P1", "P2", "P3", "P4", "P5", "P6"][index]).map_or(default, |value| value.parse().unwrap())
}
