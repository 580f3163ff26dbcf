//! How cards other than Hopper cut a product up.

use dipper_ops::Result;

use super::{Needs, PANEL_ROWS, Product};
use crate::Cuda;
use crate::kernel::Argument::{Constant, Pointer, Word};
use crate::launch::Grid;

/// A block's share of a product. All give the same bits, and a multiprocessor's blocks fit in 99 KB together.
struct Tiling {
    /// A block's rows and outputs.
    block: [usize; 2],
    /// A warp's.
    warp: [usize; 2],
    /// The columns of a stage.
    depth: usize,
    stages: usize,
    /// Those on one multiprocessor.
    blocks: usize,
}

pub fn launch(cuda: &mut Cuda, product: &Product) -> Result<()> {
    let Product { form, input, outputs, has_spans, arguments: [all, first, second], .. } = *product;
    let wide = Tiling { block: [128, 2 * PANEL_ROWS], warp: [64, 64], depth: 64, stages: 4, blocks: 1 };
    let Tiling { block, warp, depth, stages, blocks } = match form.needs {
        // The sums of a span, and their totals, must both fit in the registers.
        _ if has_spans => Tiling { block: [128, 128], warp: [64, 32], depth: 128, stages: 3, blocks: 1 },
        // These have the fewest outputs, and small tiles waste less of the last wave.
        Needs::Nothing => Tiling { block: [128, 128], stages: 3, blocks: 2, ..wide },
        Needs::Pairs => wide,
        Needs::Panels => Tiling { warp: [32, PANEL_ROWS], ..wide },
    };
    let across = outputs.div_ceil(block[1]);
    let arguments = [
        ("TILE_ROWS", Constant(block[0])),
        ("PANEL_ROWS", Constant(block[1] / 2)),
        ("TILES", Constant(warp[1] / 8)),
        ("DEPTH", Constant(depth)),
        ("STAGES", Constant(stages)),
        ("BLOCKS", Constant(blocks)),
        ("input", Pointer("const u8", input.values)),
        ("input_stride", Word(input.stride)),
        ("across", Word(across)),
    ];
    let threads = 32 * (block[0] / warp[0]) * (block[1] / warp[1]);
    // Each row and each output has its columns in every stage, and a scale.
    let shared_bytes = (block[0] + block[1]) * (stages * depth + 4);
    let grid = Grid::new(input.rows.div_ceil(block[0]) * across, threads).with_shared(shared_bytes);
    cuda.launch(&form.portable, grid, &[&arguments, all, first, second])
}
