//! Float products for a few tokens: the reference's dot product, row after row, straight from the stored weights.

use bytemuck::{cast_slice, cast_slice_mut};
use dipper_ops::math::LANES;
use dipper_ops::{Matrix, PANEL};

use super::float::{F32, Steps, has_steps, with_steps};
use crate::simd::{Lanes, Simd, vectorised};

/// The most tokens in a tile. Each has two vectors of sums.
pub const TILE: usize = 2;

/// A decoded row.
pub fn room(matrix: &Matrix) -> usize {
    2 * matrix.columns().div_ceil(LANES)
}

/// Copies one token into a tile `[steps, count, 32]`, padded with zeros.
pub fn prepare(input: &[f32], place: usize, count: usize, tile: &mut [f32]) {
    let (tile, (whole, rest)) = (tile.as_chunks_mut::<LANES>().0, input.as_chunks::<LANES>());
    for (step, values) in whole.iter().enumerate() {
        tile[step * count + place] = *values;
    }
    if let Some(last) = tile.get_mut(whole.len() * count + place) {
        last.fill(0.0);
        last[..rest.len()].copy_from_slice(rest);
    }
}

pub fn multiply<S: Simd>(
    simd: S,
    matrix: &Matrix,
    panel: usize,
    input: &[f32],
    room: &mut [Lanes],
    sums: &mut [Lanes],
) {
    let (first, steps) = (panel * PANEL, matrix.columns().div_ceil(LANES));
    let (lanes, input) = (0..PANEL.min(matrix.rows() - first), cast_slice(input));
    if has_steps(matrix) {
        return with_steps!(matrix, all => rows(simd, all, first, lanes, input, sums));
    }
    let decoded = room[..2 * steps].as_flattened_mut();
    // The padding's products are then −0, the one number that changes no sum.
    decoded[matrix.columns()..].fill(-0.0);
    for lane in lanes {
        matrix.decode_row(first + lane, &mut decoded[..matrix.columns()]);
        rows(simd, F32(cast_slice_mut(decoded)), 0, lane..lane + 1, input, sums);
    }
}

/// Fills some `lanes` of the sums from as many rows of `weights`, from `first` on.
fn rows<S: Simd>(
    simd: S,
    weights: impl Steps,
    first: usize,
    lanes: std::ops::Range<usize>,
    input: &[[Lanes; 2]],
    sums: &mut [Lanes],
) {
    let steps = input.len() / sums.len();
    vectorised!(simd, {
        for (index, lane) in lanes.enumerate() {
            let row = weights.row(first + index, steps);
            let (pairs, rest) = sums.as_chunks_mut::<TILE>();
            for (tile, sums) in pairs.iter_mut().enumerate() {
                let dots = dots::<S, TILE>(simd, row, &input[tile * TILE * steps..][..TILE * steps]);
                for token in 0..TILE {
                    sums[token][lane] = dots[token];
                }
            }
            if let [sums] = rest {
                [sums[lane]] = dots::<S, 1>(simd, row, &input[input.len() - steps..]);
            }
        }
    });
}

#[inline(always)]
fn dots<S: Simd, const N: usize>(simd: S, row: impl Steps, tile: &[[Lanes; 2]]) -> [f32; N] {
    let mut sums = [[simd.splat(0.0); 2]; N];
    for (step, tokens) in tile.as_chunks::<N>().0.iter().enumerate() {
        row.prefetch(step);
        let weights = row.load(simd, step);
        for token in 0..N {
            for half in 0..2 {
                sums[token][half] = simd.mul_add(weights[half], simd.load(&tokens[token][half]), sums[token][half]);
            }
        }
    }
    let mut dots = [0.0; N];
    for token in 0..N {
        dots[token] = simd.sum(simd.add(sums[token][0], sums[token][1]));
    }
    dots
}
