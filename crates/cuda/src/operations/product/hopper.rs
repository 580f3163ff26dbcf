//! How Hopper cuts a product up.

use dipper_ops::Result;

use super::{Needs, PANEL_ROWS, Product};
use crate::Cuda;
use crate::blas::Operand;
use crate::kernel::Argument::{Constant, Value, Word};
use crate::launch::Grid;
use crate::tensor_map::{BOX_COLUMNS, TensorMap};

/// The rows of a tile's input.
const TILE_ROWS: usize = 128;
/// The blocks that share a part of their tiles.
const CLUSTER: usize = 2;
/// What a tile costs beside its products, in rows of a panel.
const OVERHEAD: usize = 16;

pub fn launch(cuda: &mut Cuda, product: &Product) -> Result<()> {
    let Product { form, input, matrices, outputs, row_bytes, has_spans, arguments: [all, first, second] } = *product;
    let panels: &[usize] = match form.needs {
        // The sums of a span, and their totals, must both fit in the registers.
        _ if has_spans => &[96, 80],
        Needs::Nothing => &[PANEL_ROWS, 112, 104, 96],
        Needs::Pairs | Needs::Panels => &[PANEL_ROWS],
    };
    let (clusters, across) = (cuda.multiprocessors / CLUSTER, |panel_rows: usize| outputs.div_ceil(2 * panel_rows));
    let pairs = |panel_rows| (input.rows.div_ceil(TILE_ROWS) * across(panel_rows)).div_ceil(CLUSTER);
    // The panels whose last wave ends first. All give the same bits.
    let time = |panel_rows: &usize| pairs(*panel_rows).div_ceil(clusters) * (panel_rows + OVERHEAD);
    let panel_rows = panels.iter().copied().min_by_key(time).expect("there are panels");

    // Any two bytes pass for a value in BF16.
    let map = |address, rows, stride: usize, box_rows| {
        TensorMap::new(Operand::bf16(address, stride / 2), [rows, 1, row_bytes / 2], stride / 2, box_rows)
    };
    let input_map = map(input.values, input.rows, input.stride, TILE_ROWS / CLUSTER)?;
    let [one, two, three] = matrices.map(|(weights, codes)| map(codes, weights.rows, row_bytes, panel_rows));
    let maps = [one?, two?, three?].map(|map| map.words());
    // Each stage has two barriers, and each of the eight warps that multiply has the weights' scales.
    let stage_bytes = (TILE_ROWS + 2 * panel_rows) * 2 * BOX_COLUMNS + 16;
    let scale_bytes = 8 * matrices[0].0.format.scale_bytes(2 * panel_rows, row_bytes);
    let stages = (cuda.architecture.shared_bytes - scale_bytes) / stage_bytes;
    let arguments = [
        ("TILE_ROWS", Constant(TILE_ROWS)),
        ("PANEL_ROWS", Constant(panel_rows)),
        ("TILES", Constant(panel_rows / 4)),
        ("STAGES", Constant(stages)),
        ("CLUSTER", Constant(CLUSTER)),
        ("input", input_map.argument()),
        ("maps[3]", Value("TensorMap", 64, bytemuck::bytes_of(&maps))),
        ("tile_pairs", Word(pairs(panel_rows))),
        ("across", Word(across(panel_rows))),
    ];
    let grid =
        Grid::new(CLUSTER * pairs(panel_rows).min(clusters), 384).with_shared(stages * stage_bytes + scale_bytes);
    cuda.launch(&form.hopper, grid, &[&arguments, all, first, second])
}
