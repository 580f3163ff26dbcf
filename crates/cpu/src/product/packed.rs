//! Float products for many tokens: a panel is decoded and transposed once, then meets every tile in [`outer`] products.

use std::ops::Range;

use bytemuck::{cast, cast_slice};
use dipper_ops::math::LANES;
use dipper_ops::{Matrix, PANEL};

use super::float::{Steps, has_steps, with_steps};
use super::outer::{self, LEVELS, lane_of};
use crate::memory::{Instalments, carve};
use crate::simd::{Lanes, Simd, vectorised, with_tile};

/// The widest panel that fits in a thread's scratch.
const MOST_COLUMNS: usize = 36_864;
/// The vectors of a packed panel that meet all tiles before the next do, and so stay in the cache.
const SEGMENT: usize = 2048;

pub fn suits(matrix: &Matrix) -> bool {
    has_steps(matrix) && matrix.columns() <= MOST_COLUMNS
}

/// The distance between the leaves of a packed panel. It is odd, or they would compete for a few sets of the cache.
fn leaf_stride(steps: usize) -> usize {
    steps | 1
}

/// A packed panel, and each token's waiting sums.
pub fn room(matrix: &Matrix, tokens: usize) -> usize {
    LANES * leaf_stride(matrix.columns() / LANES) + LEVELS * tokens
}

/// Copies one token into a tile `[leaves, steps, count]`.
pub fn prepare(input: &[f32], place: usize, count: usize, tile: &mut [f32]) {
    let steps = input.as_chunks::<LANES>().0;
    for (leaf, tile) in tile.chunks_exact_mut(steps.len() * count).enumerate() {
        let lane = lane_of(leaf);
        for (tokens, step) in tile.chunks_exact_mut(count).zip(steps) {
            tokens[place] = step[lane];
        }
    }
}

pub fn multiply<S: Simd>(
    simd: S,
    matrix: &Matrix,
    panel: usize,
    input: &[f32],
    mut room: &mut [Lanes],
    sums: &mut [Lanes],
) {
    let (first, steps) = (panel * PANEL, matrix.columns() / LANES);
    let (rows, packed) = (PANEL.min(matrix.rows() - first), carve(&mut room, LANES * leaf_stride(steps)));
    with_steps!(matrix, all => vectorised!(simd, pack(simd, all, first..first + rows, steps, packed)));

    let bytes = matrix.format().code_bytes(PANEL, matrix.columns());
    let instalments = LANES * sums.len().div_ceil(S::FLOAT_TILE);
    let next = &mut Instalments::new(matrix.codes(), (panel + 1) * bytes..(panel + 2) * bytes, instalments);
    let segment = (SEGMENT / steps).max(1);
    for first in (0..LANES).step_by(segment) {
        let tiles = input.chunks(S::FLOAT_TILE * matrix.columns()).zip(room.chunks_mut(S::FLOAT_TILE * LEVELS));
        for ((input, waiting), sums) in tiles.zip(sums.chunks_mut(S::FLOAT_TILE)) {
            let leaves = first..LANES.min(first + segment);
            with_tile!(N = sums.len(), S::FLOAT_TILE, {
                vectorised!(simd, tile::<S, N>(simd, leaves, packed, input, next, waiting, sums))
            });
        }
    }
}

/// Turns some `rows` of `weights`, each `[steps, 32]`, into `packed` `[leaves, steps, 16 rows]`.
#[inline(always)]
fn pack<S: Simd>(simd: S, weights: impl Steps, rows: Range<usize>, steps: usize, packed: &mut [Lanes]) {
    let mut sources = [weights; PANEL];
    for (source, row) in sources.iter_mut().zip(rows.clone()) {
        *source = weights.row(row, steps);
    }
    let mut block = [[[0.0; PANEL]; 2]; PANEL];
    for step in 0..steps {
        for (block, source) in block.iter_mut().zip(&sources[..rows.len()]) {
            let [low, high] = source.load(simd, step);
            *block = [simd.lanes(low), simd.lanes(high)];
        }
        for first in (0..LANES).step_by(4) {
            let rows = cast_slice(&block.as_flattened().as_flattened()[first..]);
            let columns: [Lanes; 4] = cast(simd.transpose(rows, size_of::<[f32; LANES]>()));
            for index in 0..4 {
                packed[lane_of(first + index) * leaf_stride(steps) + step] = columns[index];
            }
        }
    }
}

#[inline(always)]
fn tile<S: Simd, const N: usize>(
    simd: S,
    leaves: Range<usize>,
    packed: &[Lanes],
    input: &[f32],
    next: &mut Instalments,
    waiting: &mut [Lanes],
    totals: &mut [Lanes],
) {
    let steps = input.len() / (N * LANES);
    for leaf in leaves {
        next.fetch_next();
        let (weights, input) = (&packed[leaf * leaf_stride(steps)..][..steps], &input[leaf * steps * N..]);
        let sums = outer::accumulate(simd, [simd.splat(0.0); N], weights, input, [N, 1]);
        outer::add_leaf(simd, leaf, sums, waiting, totals);
    }
}
