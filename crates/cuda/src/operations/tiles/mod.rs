//! What products share whose weights are decoded in registers: see `tile.cuh`.

use dipper_ops::{Format, Result, Tensor, Weights};

use crate::Cuda;
use crate::driver::Address;
use crate::kernel::Argument::{Constant, Long, Pointer, Read};
use crate::kernel::{Kernel, Named};
use crate::launch::Grid;

/// The columns in a stage.
pub const STEP: usize = 128;
/// The tokens of the narrower warpgroup product: half of what one of Kimi K3's experts meets in 8,192 rows, and some.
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
    let has_format = match weights.format {
        Format::Fp8Blocks(block) => block.columns() == STEP,
        format => format != Format::F32,
    };
    has_format && weights.columns.is_multiple_of(STEP)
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
    /// Once or twice [`WARPGROUP_TOKENS`] takes Hopper's instructions.
    pub tokens: usize,
    /// The rows of weights, of which each warp multiplies 16.
    pub rows: usize,
    /// The sets of warps that divide the columns: 1 or 2.
    pub teams: usize,
    /// More stages hide more of the memory's delay, and fewer leave room for another block.
    pub most_stages: usize,
}

impl Tile {
    /// The same, or with fewer rows if too few stages of weights in `format` would fit.
    pub fn fitted(self, cuda: &Cuda, format: Format) -> Self {
        let fits = self.stages(cuda, format) >= 2 + usize::from(self.has_warpgroups());
        if fits { self } else { Self { rows: self.rows / 2, ..self }.fitted(cuda, format) }
    }

    fn has_warpgroups(self) -> bool {
        self.tokens.is_multiple_of(WARPGROUP_TOKENS)
    }

    fn stage_bytes(self, format: Format) -> usize {
        2 * STEP * self.tokens + format.code_bytes(self.rows, STEP) + 16 * self.rows
    }

    fn stages(self, cuda: &Cuda, format: Format) -> usize {
        ((cuda.architecture.shared_bytes - 4 * self.tokens) / self.stage_bytes(format)).min(self.most_stages)
    }

    /// The form of a kernel that suits it, with its grid and its constants.
    pub fn prepare(
        self,
        cuda: &Cuda,
        forms: &'static [Kernel; 2],
        format: Format,
        blocks: usize,
    ) -> (&'static Kernel, Grid, [Named<'static>; 3]) {
        let stages = self.stages(cuda, format);
        let grid = Grid::new(blocks, 2 * self.rows * self.teams)
            .with_shared(stages * self.stage_bytes(format) + 4 * self.tokens);
        let constants = [("TOKENS", self.tokens), ("STAGES", stages), ("TEAMS", self.teams)];
        (&forms[usize::from(self.has_warpgroups())], grid, constants.map(|(name, value)| (name, Constant(value))))
    }
}
