//! Float products for hundreds of tokens, with the sums in the order that suits the caches.
//!
//! A task is some panels and some tokens. It goes through the columns in passes. In each, the panels are decoded and
//! transposed into a block that stays in the second-level cache, and every tile of tokens, which stays in the first,
//! meets all of them. Weights are so decoded once for thousands of tokens, and the input needs no preparation.
//!
//! A matrix of few columns, such as a patch projection, needs one pass only. Its block then holds more panels, and its
//! sums go from the registers to the output with their bias, so that the writing overlaps the arithmetic.

use std::ops::Range;

use bytemuck::{cast, cast_slice};
use dipper_ops::math::from_bf16;
use dipper_ops::operations::Epilogue;
use dipper_ops::{Arithmetic, Format, Matrix, PANEL};

use super::kernel::Kernel;
use super::{Product, outer};
use crate::memory::{Disjoint, carve, prefetch};
use crate::operations::Context;
use crate::simd::{Lanes, Simd, vectorised, with_tile};

/// The most columns in a pass.
const DEPTH: usize = 256;
/// The most vectors in a block.
const BLOCK: usize = 16 * DEPTH;
/// The most panels in a block.
const MOST_PANELS: usize = 64;
/// The most vectors of sums that a task keeps between passes.
const MOST_SUMS: usize = 1 << 15;
/// Up to this many tokens, [`Kernel::Packed`] is faster on long rows, since it reads the weights in their order.
const MOST_PACKED_TOKENS: usize = 128;
/// Tokens are not divided among threads in parts smaller than this, for each part decodes the weights again.
const LEAST_TOKENS: usize = 96;

pub fn suits(matrix: &Matrix, arithmetic: Arithmetic, tokens: usize) -> bool {
    let short = matrix.columns() <= DEPTH / 2;
    arithmetic == Arithmetic::Fast
        && matches!(matrix.format(), Format::F32 | Format::Bf16)
        && tokens > super::kernel::MOST_DIRECT_TOKENS
        && (tokens > MOST_PACKED_TOKENS || short || Kernel::choose(matrix, arithmetic, tokens) == Kernel::Direct)
}

pub fn run<S: Simd>(product: &Product, context: &mut Context<S>, output: &mut [f32]) {
    let (simd, threads, matrix) = (context.simd, context.pool.threads(), &product.matrices[0]);
    let (tokens, sides) = (output.len() / product.output_stride, 1 + usize::from(product.up.is_some()));
    let (panels, tiles) = (matrix.rows().div_ceil(PANEL), tokens.div_ceil(S::FLOAT_TILE));
    let depth = matrix.columns().div_ceil(matrix.columns().div_ceil(DEPTH)).next_multiple_of(PANEL);

    // Tasks are of one size, and as far as the work allows, there are as many for each thread.
    let mut blocks = panels.div_ceil((BLOCK / depth).min(MOST_PANELS) / sides);
    if blocks > threads {
        blocks = blocks.next_multiple_of(threads);
    }
    let most_tiles = MOST_SUMS / (panels.div_ceil(blocks) * sides * S::FLOAT_TILE);
    let mut runs = if depth < matrix.columns() { tiles.div_ceil(most_tiles) } else { 1 };
    if !blocks.is_multiple_of(threads) {
        runs = runs.next_multiple_of(threads).min(tokens / LEAST_TOKENS).max(runs);
    }
    if blocks * runs < threads {
        blocks = threads.div_ceil(runs).min(panels);
    }

    let output = Disjoint::new(output);
    let cost = sides * tokens * matrix.rows() * matrix.columns() / 8;
    context.pool.deal(blocks * runs, cost, &|tasks, scratch| {
        for task in tasks {
            let part = |index: usize, parts: usize, all: usize| index * all / parts..(index + 1) * all / parts;
            let (panels, tiles) = (part(task % blocks, blocks, panels), part(task / blocks, runs, tiles));
            let tokens = tiles.start * S::FLOAT_TILE..tokens.min(tiles.end * S::FLOAT_TILE);
            let room = scratch.take(BLOCK + DEPTH + MOST_SUMS);
            // SAFETY: each task has its own panels or its own tokens.
            unsafe { Task { product, panels, tokens, output: &output }.run(simd, depth, room) };
        }
    });
}

struct Task<'a> {
    product: &'a Product<'a>,
    panels: Range<usize>,
    tokens: Range<usize>,
    output: &'a Disjoint<'a, f32>,
}

impl Task<'_> {
    /// # Safety
    ///
    /// No other thread may use these tokens' outputs for these panels.
    unsafe fn run<S: Simd>(&self, simd: S, depth: usize, mut room: &mut [Lanes]) {
        let (product, matrix) = (self.product, &self.product.matrices[0]);
        let (block, rows) = (carve(&mut room, BLOCK), carve(&mut room, DEPTH).as_flattened_mut().as_chunks_mut().0);
        let matrices = std::iter::once(matrix).chain(product.up.map(|(up, _)| &up[0]));
        let panels = matrices.flat_map(|matrix| self.panels.clone().map(move |panel| (matrix, panel)));
        let (count, one_pass) = (panels.clone().count(), depth >= matrix.columns());
        let projects = one_pass && product.up.is_none() && product.epilogue == Epilogue::Store;
        for first in (0..matrix.columns()).step_by(depth) {
            let columns = first..matrix.columns().min(first + depth);
            let block = &mut block[..count * columns.len()]; // [panels, columns]
            for ((matrix, panel), packed) in panels.clone().zip(block.chunks_mut(columns.len())) {
                vectorised!(simd, pack(simd, matrix, panel, first, rows, packed));
            }
            for token in self.tokens.clone().step_by(S::FLOAT_TILE) {
                let tile = token..self.tokens.end.min(token + S::FLOAT_TILE);
                if projects {
                    with_tile!(N = tile.len(), S::FLOAT_TILE, {
                        // SAFETY: the caller gives these outputs to this thread.
                        vectorised!(simd, unsafe { self.project::<S, N>(simd, token, block, rows) })
                    });
                    continue;
                }
                let kept = if one_pass { 0 } else { token - self.tokens.start };
                let sums = &mut room[kept * count..][..tile.len() * count]; // [panels, tokens]
                with_tile!(N = tile.len(), S::FLOAT_TILE, {
                    vectorised!(simd, self.multiply::<S, N>(simd, token, columns.clone(), block, rows, sums))
                });
                if columns.end == matrix.columns() {
                    let (sums, up_sums) = sums.split_at_mut(self.panels.len() * tile.len());
                    // SAFETY: the caller gives these outputs to this thread.
                    unsafe { product.finish(simd, tile, self.panels.clone(), sums, up_sums, self.output) };
                }
            }
        }
    }

    /// Stores the outputs of `N` tokens from `first`, given a block of all columns.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn project<S: Simd, const N: usize>(
        &self,
        simd: S,
        first: usize,
        block: &[Lanes],
        tile: &mut [[f32; DEPTH]],
    ) {
        let Product { matrices, input, input_stride, bias, output_stride, .. } = *self.product;
        let (rows, columns) = (matrices[0].rows(), matrices[0].columns());
        for place in 0..N {
            let token = &input[(first + place) * input_stride..][..columns];
            prefetch(token, N * input_stride * size_of::<f32>());
            tile[place][..columns].copy_from_slice(token);
        }
        for (panel, weights) in self.panels.clone().zip(block.chunks_exact(columns)) {
            let (row, count) = (panel * PANEL, PANEL.min(rows - panel * PANEL));
            let mut start = [0.0; PANEL];
            if let Some(bias) = bias {
                copy_lanes(&bias[row..][..count], &mut start[..count]);
            }
            let sums = outer::accumulate(simd, [simd.load(&start); N], weights, tile.as_flattened(), [1, DEPTH]);
            let mut lanes = [[0.0; PANEL]; N];
            outer::store(simd, sums, &mut lanes);
            for place in 0..N {
                // SAFETY: the caller gives these outputs to this thread.
                let output = unsafe { self.output.part((first + place) * output_stride + row, count) };
                prefetch(output, N * output_stride * size_of::<f32>());
                copy_lanes(&lanes[place][..count], output);
            }
        }
    }

    /// Adds a pass's products for `N` tokens from `first` to their `sums`, or starts the sums with them.
    #[inline(always)]
    fn multiply<S: Simd, const N: usize>(
        &self,
        simd: S,
        first: usize,
        columns: Range<usize>,
        block: &[Lanes],
        tile: &mut [[f32; DEPTH]],
        sums: &mut [Lanes],
    ) {
        let Product { input, input_stride, .. } = *self.product;
        let token = |place: usize| &input[(first + place) * input_stride..][columns.clone()];
        // Where they lie, the tokens may all compete for the same sets of the cache.
        for place in 0..N {
            tile[place][..columns.len()].copy_from_slice(token(place));
        }
        let panels = sums.len() / N;
        for (panel, (weights, sums)) in block.chunks_exact(columns.len()).zip(sums.as_chunks_mut::<N>().0).enumerate() {
            for place in (panel..N).step_by(panels) {
                prefetch(token(place), N * input_stride * size_of::<f32>());
            }
            prefetch(sums, 0);
            let mut pass = outer::accumulate(simd, [simd.splat(0.0); N], weights, tile.as_flattened(), [1, DEPTH]);
            if columns.start > 0 {
                for place in 0..N {
                    pass[place] = simd.add(pass[place], simd.load(&sums[place]));
                }
            }
            outer::store(simd, pass, sums);
        }
    }
}

/// Copies up to a vector of values. A whole one, the usual case, takes no call.
#[inline(always)]
fn copy_lanes(source: &[f32], target: &mut [f32]) {
    match (source.first_chunk::<PANEL>(), target.first_chunk_mut()) {
        (Some(source), Some(target)) => *target = *source,
        _ => target.iter_mut().zip(source).for_each(|(target, source)| *target = *source),
    }
}

/// Fills `packed` with a panel's columns from `first`, by way of its decoded `rows`.
#[inline(always)]
fn pack<S: Simd>(
    simd: S,
    matrix: &Matrix,
    panel: usize,
    first: usize,
    rows: &mut [[f32; DEPTH]],
    packed: &mut [Lanes],
) {
    let size = matrix.format().code_bytes(1, 1);
    for (row, values) in (panel * PANEL..).zip(rows.iter_mut()) {
        if row >= matrix.rows() {
            values.fill(0.0);
            continue;
        }
        let codes = &matrix.codes()[(row * matrix.columns() + first) * size..][..packed.len() * size];
        prefetch(codes, PANEL * matrix.columns() * size);
        if matrix.format() == Format::F32 {
            for (value, bytes) in values.iter_mut().zip(codes.as_chunks().0) {
                *value = f32::from_le_bytes(*bytes);
            }
        } else {
            for (value, bytes) in values.iter_mut().zip(codes.as_chunks().0) {
                *value = from_bf16(u16::from_le_bytes(*bytes));
            }
        }
    }
    let (rows, (whole, rest)) = (rows.as_flattened(), packed.as_chunks_mut::<4>());
    for (index, columns) in whole.iter_mut().enumerate() {
        *columns = cast(simd.transpose(cast_slice(&rows[4 * index..]), size_of::<[f32; DEPTH]>()));
    }
    for (column, lanes) in (4 * whole.len()..).zip(rest) {
        *lanes = std::array::from_fn(|row| rows[row * DEPTH + column]);
    }
}
