//! A block of attention for a few queries, with the channels across the lanes: decoding where few heads share a key.

use std::ops::Range;

use bytemuck::cast_slice;
use dipper_ops::PANEL;
use dipper_ops::math::{self, LANES, exp};
use dipper_ops::operations::Attention;

use super::{Bundle, HEADER, MOST_NARROW_QUERIES};
use crate::memory::prefetch;
use crate::simd::{Lanes, Simd, vectorised};

/// How many positions ahead keys and values are fetched. A head's part of them is too short for the processor to guess.
const AHEAD: usize = 8;

/// Each query's scores and output.
pub fn room(attention: &Attention) -> usize {
    MOST_NARROW_QUERIES * (Attention::BLOCK + attention.value_width()).div_ceil(PANEL)
}

pub fn summarise<S: Simd>(
    simd: S,
    bundle: &Bundle,
    positions: Range<usize>,
    room: &mut [Lanes],
    summary: &mut [Lanes],
) {
    let attention = bundle.inputs.attention;
    let (key_width, value_width) = (attention.key_width(), attention.value_width());
    let (key_stride, value_stride) = (attention.keys.width(), attention.values.width());
    let (scores, outputs) = room.as_flattened_mut().split_at_mut(MOST_NARROW_QUERIES * Attention::BLOCK);
    let scores = &mut scores.as_chunks_mut::<{ Attention::BLOCK }>().0[..bundle.count];
    let queries: [_; MOST_NARROW_QUERIES] = std::array::from_fn(|lane| bundle.query(lane));
    super::clear(summary);
    outputs[..bundle.count * value_width].fill(0.0);

    vectorised!(simd, {
        for (index, position) in positions.clone().enumerate() {
            let key = &bundle.keys[position * key_stride..][..key_width];
            prefetch(key, AHEAD * key_stride * size_of::<f32>());
            for (scores, query) in scores.iter_mut().zip(queries) {
                scores[index] = dot(simd, query, key) * attention.scale;
            }
        }
        for (lane, scores) in scores.iter_mut().enumerate() {
            let scores = &mut scores[..bundle.visible[lane].min(positions.end).saturating_sub(positions.start)];
            let mut largest = f32::MIN;
            for score in scores.iter() {
                largest = largest.max(*score);
            }
            for score in scores.iter_mut() {
                *score = exp(*score - largest);
            }
            (summary[0][lane], summary[1][lane]) = (largest, math::sum(scores));
        }
        for (index, position) in positions.enumerate() {
            let value = &bundle.values[position * value_stride..][..value_width];
            prefetch(value, AHEAD * value_stride * size_of::<f32>());
            for (lane, shares) in scores.iter().enumerate() {
                if position < bundle.visible[lane] {
                    add_share(simd, shares[index], value, &mut outputs[lane * value_width..][..value_width]);
                }
            }
        }
    });
    for lane in 0..bundle.count {
        let channels = summary[HEADER..].iter_mut().zip(&outputs[lane * value_width..]);
        channels.for_each(|(channel, output)| channel[lane] = *output);
    }
}

/// [`math::dot`], kept in registers where the width allows.
#[inline(always)]
fn dot<S: Simd>(simd: S, query: &[f32], key: &[f32]) -> f32 {
    if !key.len().is_multiple_of(LANES) {
        return math::dot(query, key);
    }
    let mut sums = [simd.splat(0.0); 2];
    for (query, key) in cast_slice::<_, [Lanes; 2]>(query).iter().zip(cast_slice::<_, [Lanes; 2]>(key)) {
        for half in 0..2 {
            sums[half] = simd.mul_add(simd.load(&query[half]), simd.load(&key[half]), sums[half]);
        }
    }
    simd.sum(simd.add(sums[0], sums[1]))
}

#[inline(always)]
fn add_share<S: Simd>(simd: S, share: f32, value: &[f32], output: &mut [f32]) {
    let ((values, value_rest), (outputs, output_rest)) = (value.as_chunks(), output.as_chunks_mut());
    for (output, value) in outputs.iter_mut().zip(values) {
        *output = simd.lanes(simd.mul_add(simd.splat(share), simd.load(value), simd.load(output)));
    }
    for (output, value) in output_rest.iter_mut().zip(value_rest) {
        *output = share.mul_add(*value, *output);
    }
}
