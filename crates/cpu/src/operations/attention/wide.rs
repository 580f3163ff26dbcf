//! A block of attention with a query in each lane. Keys and values are broadcast from the cache as it is, and no step of
//! the softmax crosses lanes.

use dipper_ops::math::{LANES, exp};
use dipper_ops::operations::Attention;
use dipper_ops::{Arithmetic, PANEL};

use super::{Bundle, HEADER};
use crate::memory::{carve, prefetch};
use crate::product::outer::{self, LEVELS, lane_of};
use crate::simd::{Lanes, Simd, vectorised, with_tile};

/// The positions whose values meet all channels before the next do. The cache holds few rows that lie so far apart.
const RUN: usize = 16;

/// The queries, the scores, and the sums that wait in a dot product's tree.
pub fn room(attention: &Attention) -> usize {
    attention.key_width() + Attention::BLOCK + LEVELS * PANEL
}

/// Transposes the queries to the start of `room`, with their channels in the order in which they are added.
pub fn pack_queries(bundle: &Bundle, room: &mut [Lanes]) {
    for lane in 0..PANEL {
        let query = bundle.query(lane);
        let put = |(packed, value): (&mut Lanes, &f32)| packed[lane] = *value;
        if bundle.inputs.arithmetic == Arithmetic::Fast {
            room.iter_mut().zip(query).for_each(put);
        } else {
            let by_leaf = (0..LANES).flat_map(|leaf| query.iter().skip(lane_of(leaf)).step_by(LANES));
            room.iter_mut().zip(by_leaf).for_each(put);
        }
    }
}

pub fn summarise<S: Simd>(simd: S, bundle: &Bundle, block: usize, mut room: &mut [Lanes], summary: &mut [Lanes]) {
    let (attention, positions) = (bundle.inputs.attention, bundle.positions(block));
    let (queries, stride) = (carve(&mut room, attention.key_width()), attention.keys.width());
    let keys = &bundle.keys(0)[positions.start * stride..];
    let scores = share(simd, bundle, queries, (keys, stride), block, room, summary);

    let (channels, values, stride) = (&mut summary[HEADER..], bundle.values(0), attention.values.width());
    channels.fill([0.0; PANEL]);
    vectorised!(simd, {
        for (first, shares) in positions.step_by(RUN).zip(scores.chunks(RUN)) {
            for position in first..first + shares.len() {
                prefetch(&values[position * stride..][..channels.len()], RUN * stride * size_of::<f32>());
            }
            for (tile, channels) in channels.chunks_mut(S::FLOAT_TILE).enumerate() {
                let values = &values[first * stride + tile * S::FLOAT_TILE..];
                with_tile!(N = channels.len(), S::FLOAT_TILE, gather::<S, N>(simd, shares, values, stride, channels));
            }
        }
    });
}

/// Fills the header of a block's summary, and returns its positions' shares. Its `keys` are `stride` values apart.
pub fn share<'a, S: Simd>(
    simd: S,
    bundle: &Bundle,
    queries: &[Lanes],
    (keys, stride): (&[f32], usize),
    block: usize,
    room: &'a mut [Lanes],
    summary: &mut [Lanes],
) -> &'a [Lanes] {
    let positions = bundle.positions(block);
    let (scores, waiting) = room.split_at_mut(positions.len());
    for (tile, scores) in scores.chunks_mut(S::FLOAT_TILE).enumerate() {
        let keys = &keys[tile * S::FLOAT_TILE * stride..];
        with_tile!(N = scores.len(), S::FLOAT_TILE, {
            vectorised!(simd, score::<S, N>(simd, bundle, queries, keys, stride, waiting, scores))
        });
    }
    (summary[0], summary[1]) = vectorised!(simd, softmax(simd, bundle, positions.start, scores));
    scores
}

/// The dot products of the queries with the first `N` keys.
#[inline(always)]
fn score<S: Simd, const N: usize>(
    simd: S,
    bundle: &Bundle,
    mut queries: &[Lanes],
    keys: &[f32],
    stride: usize,
    waiting: &mut [Lanes],
    scores: &mut [Lanes],
) {
    let (width, zeros) = (queries.len(), [simd.splat(0.0); N]);
    for key in 0..N {
        prefetch(&keys[key * stride..][..width], N * stride * size_of::<f32>());
    }
    if bundle.inputs.arithmetic == Arithmetic::Fast {
        return outer::store(simd, outer::accumulate(simd, zeros, queries, keys, [1, stride]), scores);
    }
    for leaf in 0..LANES {
        let lane = lane_of(leaf).min(width);
        let (channels, rest) = queries.split_at((width - lane).div_ceil(LANES));
        let sums = outer::accumulate(simd, zeros, channels, &keys[lane..], [LANES, stride]);
        outer::add_leaf(simd, leaf, sums, waiting, scores);
        queries = rest;
    }
}

/// Turns the dot products from the position `first` into shares. Returns the largest scores and the shares' totals.
#[inline(always)]
fn softmax<S: Simd>(simd: S, bundle: &Bundle, first: usize, scores: &mut [Lanes]) -> (Lanes, Lanes) {
    let scale = bundle.inputs.attention.scale;
    for score in scores.as_flattened_mut() {
        *score *= scale;
    }
    for lane in 0..PANEL {
        for scores in scores.iter_mut().skip(bundle.visible[lane].saturating_sub(first)) {
            scores[lane] = f32::NEG_INFINITY;
        }
    }
    let mut largest = simd.splat(f32::MIN);
    for scores in scores.iter() {
        largest = simd.max(simd.load(scores), largest);
    }
    let negated = simd.mul(largest, simd.splat(-1.0));
    for scores in scores.iter_mut() {
        *scores = simd.lanes(simd.add(simd.load(scores), negated));
    }
    for score in scores.as_flattened_mut() {
        *score = exp(*score);
    }
    // The order of `math::sum`, for every lane at once.
    let mut totals = [simd.splat(0.0); LANES];
    for (index, shares) in scores.iter().enumerate() {
        totals[index % LANES] = simd.add(totals[index % LANES], simd.load(shares));
    }
    for half in [16, 8, 4, 2, 1] {
        for index in 0..half {
            totals[index] = simd.add(totals[index], totals[index + half]);
        }
    }
    (simd.lanes(largest), simd.lanes(totals[0]))
}

/// Adds some positions' shares of `N` channels of their values to those `channels`.
#[inline(always)]
fn gather<S: Simd, const N: usize>(simd: S, shares: &[Lanes], values: &[f32], stride: usize, channels: &mut [Lanes]) {
    let mut sums = [simd.splat(0.0); N];
    for n in 0..N {
        sums[n] = simd.load(&channels[n]);
    }
    outer::store(simd, outer::accumulate(simd, sums, shares, values, [stride, 1]), channels);
}
