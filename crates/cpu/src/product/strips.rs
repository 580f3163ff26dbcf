//! Exact products of 8-bit integers that have one scale for a row or a long span.
//!
//! Tokens are taken in batches, whose codes are interleaved tile by tile in the shared scratch. A task transposes a
//! block of whole rows, which stays in the second-level cache, and takes every tile through it. A strip of the block
//! and a tile keep their sums in registers for a whole span.

use std::ops::Range;

use bytemuck::cast;
use dipper_ops::{Matrix, PANEL};

use super::Product;
use crate::memory::{Disjoint, LINE, SHARED_BYTES, carve, prefetch};
use crate::operations::Context;
use crate::simd::{Integers, Lanes, Simd, Words, vectorised};

/// The most bytes in a block, unless one strip has more.
const BLOCK_BYTES: usize = 768 << 10;
/// The most strips in a block.
const MOST_STRIPS: usize = 32;
/// The columns that are transposed at once. Rows are padded to a multiple.
const PIECE: usize = 16;

/// A product's input, as `Quantise` leaves it.
pub struct Codes<'a> {
    /// `[T, columns]`
    pub codes: &'a [u8],
    /// `[T, spans]`
    pub scales: &'a [f32],
    pub span: usize,
}

/// The sizes of a row for one instruction set.
#[derive(Clone, Copy)]
struct Row {
    columns: usize,
    spans: usize,
    /// Its words, and those of a span.
    words: usize,
    span_words: usize,
}

/// Computes `product`, of which the input in `f32` is not read.
pub fn run<S: Simd>(product: &Product, input: &Codes, context: &mut Context<S>, output: &mut [f32]) {
    let (simd, threads, matrix) = (context.simd, context.pool.threads(), &product.matrices[0]);
    let (columns, words) = (matrix.columns(), |columns: usize| columns.next_multiple_of(PIECE) / 4 * S::CODE_WORDS);
    let row =
        Row { columns, spans: columns.div_ceil(input.span), words: words(columns), span_words: words(input.span) };
    let (tokens, tile_size) = (input.codes.len() / columns, (row.words + row.spans) * S::STRIP_TILE);
    let tiles = tokens.div_ceil(S::STRIP_TILE);
    let batches = tiles.div_ceil((SHARED_BYTES / size_of::<i32>() / tile_size).max(1));

    let (sides, strips) = (1 + usize::from(product.up.is_some()), matrix.rows().div_ceil(S::STRIP * PANEL));
    let most_strips = (BLOCK_BYTES / (sides * S::STRIP * row.words * size_of::<Words>())).clamp(1, MOST_STRIPS);
    let blocks = strips.div_ceil(most_strips).next_multiple_of(threads).min(strips);

    let output = Disjoint::new(output);
    for batch in 0..batches {
        let tiles = part(batch, batches, tiles);
        let tokens_of = |tile: usize| tile * S::STRIP_TILE..tokens.min((tile + 1) * S::STRIP_TILE);
        let prepared = context.shared.take::<i32>(tiles.len() * tile_size);
        let parts = Disjoint::new(prepared);
        context.pool.spread(tiles.len(), 8 * tiles.len() * tile_size, &|range, _| {
            for index in range {
                // SAFETY: each tile is one item.
                let tile = unsafe { parts.part(index * tile_size, tile_size) };
                vectorised!(simd, interleave::<S>(input, row, tokens_of(tiles.start + index), tile));
            }
        });
        let cost = sides * tiles.len() * S::STRIP_TILE * matrix.rows() * columns / 32;
        context.pool.deal(blocks, cost, &|tasks, scratch| {
            for strips in tasks.map(|task| part(task, blocks, strips)) {
                let (count, first) = (strips.len() * S::STRIP, strips.start * S::STRIP);
                let panels = first..matrix.rows().div_ceil(PANEL).min(first + count);
                let room = scratch.take::<Lanes>(sides * count * (row.words + 1 + S::STRIP_TILE));
                let mut rooms = room.chunks_mut(room.len() / sides);
                let mut pack =
                    |matrix| Block::new(simd, matrix, row, first..first + count, rooms.next().expect("a side"));
                let (mut block, mut up) = (pack(matrix), product.up.map(|(up, _)| pack(&up[0])));
                for (tile, codes) in tiles.clone().zip(prepared.chunks_exact(tile_size)) {
                    let tokens = tokens_of(tile);
                    let scales = &input.scales[tokens.start * row.spans..tokens.end * row.spans];
                    let sums = block.multiply(simd, row, codes, scales);
                    let up_sums = up.as_mut().map_or(&mut [][..], |up| up.multiply(simd, row, codes, scales));
                    // SAFETY: each task has its own panels.
                    unsafe { product.finish(simd, tokens, panels.clone(), sums, up_sums, &output) };
                }
            }
        });
    }
}

fn part(index: usize, parts: usize, all: usize) -> Range<usize> {
    index * all / parts..(index + 1) * all / parts
}

/// The two words that four codes become where they are multiplied in 16 bits: the even ones, and the odd ones.
#[inline(always)]
fn widen(word: i32) -> [i32; 2] {
    let [first, second] = cast::<_, [i16; 2]>(word);
    [cast([first << 8 >> 8, second << 8 >> 8]), cast([first >> 8, second >> 8])]
}

/// Fills a tile: the tokens' codes `[words, tile]`, then what cancels the weights' offset in their sums `[spans, tile]`.
#[inline(always)]
fn interleave<S: Simd>(input: &Codes, row: Row, tokens: Range<usize>, tile: &mut [i32]) {
    tile.fill(0);
    let (words, biases) = tile.split_at_mut(row.words * S::STRIP_TILE);
    for (place, token) in tokens.enumerate() {
        let codes = &input.codes[token * row.columns..][..row.columns];
        for (step, word) in words.chunks_exact_mut(S::CODE_WORDS * S::STRIP_TILE).zip(codes.as_chunks().0) {
            let word = i32::from_ne_bytes(*word);
            if S::CODE_WORDS == 1 {
                step[place] = word;
            } else {
                [step[place], step[S::STRIP_TILE + place]] = widen(word);
            }
        }
        for (biases, codes) in biases.chunks_exact_mut(S::STRIP_TILE).zip(codes.chunks(input.span)) {
            let mut sum = 0;
            for code in codes {
                sum += i32::from(*code as i8);
            }
            biases[place] = -i32::from(S::CODE_OFFSET) * sum;
        }
    }
}

/// Some strips of a matrix, ready to be multiplied.
struct Block<'a> {
    /// `[strips, words, panels of a strip]`
    weights: &'a [Words],
    /// `[panels]`
    scales: &'a [Lanes],
    /// `[panels, tokens]`
    sums: &'a mut [Lanes],
}

impl<'a> Block<'a> {
    /// Transposes `panels`, which are whole strips and may reach past the matrix.
    fn new<S: Simd>(simd: S, matrix: &Matrix, row: Row, panels: Range<usize>, mut room: &'a mut [Lanes]) -> Self {
        let weights = bytemuck::cast_slice_mut::<_, Words>(carve(&mut room, panels.len() * row.words));
        let scales = carve(&mut room, panels.len());
        for (index, panel) in panels.enumerate() {
            let rows = matrix.rows().min(panel * PANEL)..matrix.rows().min((panel + 1) * PANEL);
            scales[index].fill(0.0);
            rows.clone().zip(&mut scales[index]).for_each(|(row, scale)| *scale = matrix.row_scale(row));
            let codes = &matrix.codes()[rows.start * row.columns..rows.end * row.columns];
            let words = &mut weights[index / S::STRIP * S::STRIP * row.words + index % S::STRIP..];
            vectorised!(simd, transpose(simd, codes, row.columns, words));
        }
        Self { weights, scales, sums: room }
    }

    /// The scaled sums `[panels, tokens]` for a tile whose tokens have these `scales` `[tokens, spans]`.
    fn multiply<S: Simd>(&mut self, simd: S, row: Row, tile: &[i32], scales: &[f32]) -> &mut [Lanes] {
        let (tokens, (codes, biases)) = (scales.len() / row.spans, tile.split_at(row.words * S::STRIP_TILE));
        let sums = &mut self.sums[..self.scales.len() * tokens];
        let mut integers: [Integers; 24] = [[0; PANEL]; _];
        let integers = &mut integers[..S::STRIP * S::STRIP_TILE];
        vectorised!(simd, {
            let strips = self.weights.chunks_exact(S::STRIP * row.words).zip(self.scales.chunks_exact(S::STRIP));
            for ((weights, row_scales), sums) in strips.zip(sums.chunks_exact_mut(S::STRIP * tokens)) {
                sums.fill([0.0; PANEL]);
                let spans = weights.chunks(S::STRIP * row.span_words).zip(codes.chunks(S::STRIP_TILE * row.span_words));
                for (span, (weights, codes)) in spans.enumerate() {
                    simd.dot_strip(weights, codes, integers);
                    for panel in 0..S::STRIP {
                        for token in 0..tokens {
                            let (bias, scale) =
                                (biases[span * S::STRIP_TILE + token], scales[token * row.spans + span]);
                            let (mut values, total) = ([0.0; PANEL], &mut sums[panel * tokens + token]);
                            for (value, sum) in values.iter_mut().zip(integers[panel * S::STRIP_TILE + token]) {
                                *value = sum.wrapping_add(bias) as f32;
                            }
                            *total =
                                simd.lanes(simd.add(simd.load(total), simd.mul(simd.load(&values), simd.splat(scale))));
                        }
                    }
                }
                for (sums, scales) in sums.chunks_exact_mut(tokens).zip(row_scales) {
                    for total in sums {
                        *total = simd.lanes(simd.mul(simd.load(total), simd.load(scales)));
                    }
                }
            }
        });
        sums
    }
}

/// Puts up to a panel's rows of `codes` into every [`Simd::STRIP`]-th of `words`.
#[inline(always)]
fn transpose<S: Simd>(simd: S, codes: &[u8], columns: usize, words: &mut [Words]) {
    for first in (0..columns).step_by(PIECE) {
        let piece = if codes.len() == PANEL * columns && first + PIECE <= columns {
            // The processor does not follow sixteen rows by itself.
            for row in (first / PIECE % 4..PANEL).step_by(4) {
                prefetch(&codes[row * columns + first], 4 * LINE);
            }
            simd.transpose(&codes[first..], columns)
        } else {
            let (mut padded, count) = ([[0; PIECE]; PANEL], PIECE.min(columns - first));
            for (padded, row) in padded.iter_mut().zip(codes.chunks_exact(columns)) {
                padded[..count].copy_from_slice(&row[first..][..count]);
            }
            simd.transpose(padded.as_flattened(), PIECE)
        };
        for (index, mut codes) in (first / 4..).zip(piece) {
            if S::CODE_WORDS == 1 {
                codes.iter_mut().for_each(|code| *code ^= S::CODE_OFFSET);
                words[index * S::STRIP] = codes;
            } else {
                let [mut even, mut odd] = [cast::<_, [i16; 2 * PANEL]>(codes); 2];
                even.iter_mut().for_each(|pair| *pair = *pair << 8 >> 8);
                odd.iter_mut().for_each(|pair| *pair >>= 8);
                (words[2 * index * S::STRIP], words[(2 * index + 1) * S::STRIP]) = (cast(even), cast(odd));
            }
        }
    }
}
