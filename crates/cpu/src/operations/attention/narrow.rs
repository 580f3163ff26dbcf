//! A block of attention with the channels across the lanes, for decoding where few heads share a key.
//!
//! Memory sets its speed, so a bundle spans neighbouring key heads and reads the cache a few whole rows at a time.

use std::ops::Range;

use bytemuck::cast_slice;
use dipper_ops::PANEL;
use dipper_ops::math::{self, LANES, exp};
use dipper_ops::operations::Attention;

use super::{Bundle, HEADER};
use crate::memory::prefetch;
use crate::simd::{Lanes, Simd, vectorised};

/// The positions that all queries meet before the next, which are fetched meanwhile.
const RUN: usize = 4;

/// Each query's scores and output.
pub fn room(attention: &Attention) -> usize {
    Attention::BLOCK + attention.value_width()
}

pub fn summarise<S: Simd>(
    simd: S,
    bundle: &Bundle,
    positions: Range<usize>,
    room: &mut [Lanes],
    summary: &mut [Lanes],
) {
    let attention = bundle.inputs.attention;
    let (key_stride, value_stride, width) = (attention.keys.width(), attention.values.width(), attention.value_width());
    let (scores, outputs) = room.as_flattened_mut().split_at_mut(PANEL * Attention::BLOCK);
    let scores = &mut scores.as_chunks_mut::<{ Attention::BLOCK }>().0[..bundle.count];
    let lanes: [_; PANEL] = std::array::from_fn(|lane| Lane {
        query: bundle.query(lane),
        keys: &bundle.keys(lane)[positions.start * key_stride..],
        values: &bundle.values(lane)[positions.start * value_stride..],
        visible: bundle.visible[lane].min(positions.end).saturating_sub(positions.start),
        leads: lane.is_multiple_of(bundle.inputs.sharing),
    });
    super::clear(summary);
    outputs[..bundle.count * width].fill(0.0);

    vectorised!(simd, {
        for first in (0..positions.len()).step_by(RUN) {
            for (lane, scores) in lanes.iter().zip(scores.iter_mut()) {
                if first + RUN <= lane.visible {
                    lane.score::<S, RUN>(simd, first, key_stride, scores);
                } else {
                    for position in first..lane.visible {
                        lane.score::<S, 1>(simd, position, key_stride, scores);
                    }
                }
            }
        }
        for (index, scores) in scores.iter_mut().enumerate() {
            (summary[0][index], summary[1][index]) = softmax(attention.scale, &mut scores[..lanes[index].visible]);
        }
        for first in (0..positions.len()).step_by(RUN) {
            for (index, (lane, shares)) in lanes.iter().zip(scores.iter()).enumerate() {
                let output = &mut outputs[index * width..][..width];
                if first + RUN <= lane.visible {
                    lane.gather::<S, RUN>(simd, first, value_stride, shares, output);
                } else {
                    for position in first..lane.visible {
                        lane.gather::<S, 1>(simd, position, value_stride, shares, output);
                    }
                }
            }
        }
    });
    for lane in 0..bundle.count {
        let channels = summary[HEADER..].iter_mut().zip(&outputs[lane * width..]);
        channels.for_each(|(channel, output)| channel[lane] = *output);
    }
}

/// One query, and the block as it sees it.
struct Lane<'a> {
    query: &'a [f32],
    keys: &'a [f32],
    values: &'a [f32],
    visible: usize,
    /// Whether it is the first on its key head, and so the one to prefetch.
    leads: bool,
}

impl Lane<'_> {
    /// `width` channels at each of `N` positions from `first`.
    #[inline(always)]
    fn rows<'a, const N: usize>(&self, cache: &'a [f32], first: usize, stride: usize, width: usize) -> [&'a [f32]; N] {
        let mut rows = [cache; N];
        for n in 0..N {
            rows[n] = &cache[(first + n) * stride..][..width];
            if self.leads {
                prefetch(rows[n], RUN * stride * size_of::<f32>());
            }
        }
        rows
    }

    #[inline(always)]
    fn score<S: Simd, const N: usize>(&self, simd: S, first: usize, stride: usize, scores: &mut [f32]) {
        let (keys, scores) = (self.rows::<N>(self.keys, first, stride, self.query.len()), &mut scores[first..][..N]);
        if !self.query.len().is_multiple_of(LANES) {
            for n in 0..N {
                scores[n] = math::dot(self.query, keys[n]);
            }
            return;
        }
        for n in 0..N {
            let mut sums = [simd.splat(0.0); 2];
            for (query, key) in cast_slice::<_, [Lanes; 2]>(self.query).iter().zip(cast_slice::<_, [Lanes; 2]>(keys[n]))
            {
                for half in 0..2 {
                    sums[half] = simd.mul_add(simd.load(&query[half]), simd.load(&key[half]), sums[half]);
                }
            }
            scores[n] = simd.sum(simd.add(sums[0], sums[1]));
        }
    }

    #[inline(always)]
    fn gather<S: Simd, const N: usize>(
        &self,
        simd: S,
        first: usize,
        stride: usize,
        shares: &[f32],
        output: &mut [f32],
    ) {
        let values = self.rows::<N>(self.values, first, stride, output.len());
        let shares: [f32; N] = shares[first..].as_chunks().0[0];
        let (whole, rest) = output.as_chunks_mut();
        for (index, output) in whole.iter_mut().enumerate() {
            let mut sum = simd.load(output);
            for n in 0..N {
                sum = simd.mul_add(simd.splat(shares[n]), simd.load(&values[n].as_chunks().0[index]), sum);
            }
            *output = simd.lanes(sum);
        }
        for (channel, sum) in (whole.len() * PANEL..).zip(rest) {
            for n in 0..N {
                *sum = shares[n].mul_add(values[n][channel], *sum);
            }
        }
    }
}

/// Turns dot products into shares. Returns the largest score and the shares' total.
#[inline(always)]
fn softmax(scale: f32, scores: &mut [f32]) -> (f32, f32) {
    let mut largest = f32::MIN;
    for score in scores.iter_mut() {
        *score *= scale;
        largest = largest.max(*score);
    }
    for score in scores.iter_mut() {
        *score = exp(*score - largest);
    }
    (largest, math::sum(scores))
}
