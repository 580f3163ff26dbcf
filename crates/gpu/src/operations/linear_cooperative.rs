//! The product of BF16 weights and many vectors, with cooperative matrices.
//!
//! Each row of weights and each vector has a scale of its own, kept in the workspace in that order. The vectors are
//! packed beforehand. The weights are converted on their way into workgroup memory, so they need no second copy.

use std::sync::Arc;

use dipper_ops::{Format, Result, Tensor, Weights};

use super::elementwise::UPDATE;
use super::linear::{NARROW_TILE, Product};
use super::{SCALING, TILES};
use crate::Gpu;
use crate::cooperative::Matrices;
use crate::kernel::Argument::{Array, Constant, ReadQuads, Tile, Word, Write, WriteArray, WriteQuads};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::weights::DECODING;

static MEASURE: Kernel =
    Kernel { entry: "measure_weights", sources: &[DECODING, SCALING, include_str!("measure_weights.wgsl")] };
static PACK: Kernel = Kernel { entry: "pack_vectors", sources: &[SCALING, include_str!("pack_vectors.wgsl")] };
const SOURCE: &str = include_str!("linear_cooperative.wgsl");
/// These two share an entry, and are told apart by their tiles.
static SMALL_TILES: Kernel =
    Kernel { entry: "linear_cooperative", sources: &[DECODING, UPDATE, SCALING, TILES, SOURCE] };
static LARGE_TILES: Kernel = Kernel {
    entry: "linear_cooperative",
    sources: &[DECODING, UPDATE, SCALING, include_str!("tiles_in_quads.wgsl"), SOURCE],
};

/// The subgroups along each side of a workgroup.
const SIDE: usize = 2;
/// The tiles along each side of a subgroup's sums.
const SUBGROUP_TILES: usize = 4;
/// The columns in a turn. Packed vectors are padded to whole turns.
const DEPTH: usize = 32;
/// The threads that go over one row or vector.
const ROW_THREADS: usize = 128;

/// The vectors that can be packed and scaled at once.
pub fn packed_room(gpu: &Gpu, weights: Weights) -> usize {
    let packed = 2 * gpu.packed.size() / weights.columns.next_multiple_of(DEPTH);
    packed.min(gpu.workspace.size().saturating_sub(weights.rows))
}

/// Packs vectors, and returns the words that they fill. Their scales go to the workspace, from `first_factor` on.
pub fn pack(gpu: &mut Gpu, input: Tensor, first_factor: usize) -> Result<Tensor> {
    let (buffer, words) = (gpu.buffer_of(gpu.packed), input.width().next_multiple_of(DEPTH) / 2);
    let arguments = [
        ("input", ReadQuads(input)),
        ("packed", WriteArray(&buffer)),
        ("factors", Write(gpu.workspace)),
        ("columns", Word(input.width())),
        ("octets", Word(words / 4)),
        ("first_vector_factor", Word(first_factor)),
    ];
    gpu.launch(&PACK, Grid::new(input.rows(), ROW_THREADS), &[&arguments])?;
    Ok(gpu.packed.view(input.rows(), words))
}

pub fn suits(gpu: &Gpu, product: &Product) -> bool {
    product.weights.format == Format::Bf16
        && product.is_aligned()
        && product.input.rows().min(packed_room(gpu, product.weights)) > NARROW_TILE
}

pub fn record(gpu: &mut Gpu, product: &Product, matrices: Matrices) -> Result<()> {
    let Product { input, weights, bias, update, output, .. } = *product;
    let (stack, packed) = (Arc::clone(&gpu.stacks[weights.id]), gpu.buffer_of(gpu.packed));
    let kernel = if matrices.tile > 8 { &LARGE_TILES } else { &SMALL_TILES };
    let size = SIDE * SUBGROUP_TILES * matrices.tile;
    for piece in &stack.pieces {
        let grid = Grid::new(piece.rows.len(), ROW_THREADS);
        gpu.launch(&MEASURE, grid, &[&piece.arguments(weights), &[("factors", Write(gpu.workspace))]])?;
    }

    // Batches of equal size keep the device fuller than large ones and a rest.
    let room = packed_room(gpu, product.weights);
    let most = input.rows().div_ceil(input.rows().div_ceil(room)).next_multiple_of(size).min(room);
    for batch in gpu.batches(input.rows(), most, &[]) {
        let vectors = batch.rows.len();
        let octets = pack(gpu, batch.of(input), weights.rows)?.width() / 4;
        let arguments = [
            ("TILE", Tile(matrices.tile)),
            ("SUBGROUP", Constant(matrices.subgroup)),
            ("DEPTH", Constant(DEPTH)),
            ("SIDE", Constant(SIDE)),
            ("TILES", Constant(SUBGROUP_TILES)),
            ("packed", Array(&packed, 4)),
            ("factors", ReadQuads(gpu.workspace)),
            ("bias", ReadQuads(bias.unwrap_or(gpu.unused))),
            ("output", WriteQuads(batch.of(output))),
            ("biased", Word(bias.is_some().into())),
            ("vectors", Word(vectors)),
            ("octets", Word(octets)),
            ("first_vector_factor", Word(weights.rows)),
            ("output_width", Word(output.width())),
        ];
        for piece in &stack.pieces {
            let workgroups = vectors.div_ceil(size) * piece.rows.len().div_ceil(size);
            let work = matrices.cost(vectors * piece.rows.len() * weights.columns);
            let grid = Grid::new(workgroups, SIDE * SIDE * matrices.subgroup).costing(vectors, work);
            gpu.launch(kernel, grid, &[&arguments, &piece.arguments(weights), &update.arguments()])?;
        }
    }
    Ok(())
}
