//! The gather that makes a convolution a matrix product.
//!
//! The input has its channels side by side and a kernel has its taps side by side, so each position is a transposition.

use std::ops::Range;

use bytemuck::{cast, cast_slice};
use dipper_ops::PANEL;
use dipper_ops::operations::{Axis, Unfold};

use super::{Context, row_of};
use crate::memory::Disjoint;
use crate::simd::{Lanes, Simd, vectorised};

/// The most channels that are transposed at once.
const STRIP: usize = 128;

pub fn unfold<S: Simd>(context: &mut Context<S>, unfold: &Unfold) {
    let (simd, input, mut output) =
        (context.simd, &*context.store.get(unfold.input), context.store.get_mut(unfold.output));
    let ([rows, width], channels, taps) = (unfold.output.shape(), unfold.input.width(), unfold.taps());
    let output = Disjoint::new(&mut output);
    context.pool.spread(rows, 4 * rows * width, &|rows, scratch| {
        let room = scratch.take(taps.next_multiple_of(PANEL) * channels.min(STRIP));
        vectorised!(simd, {
            for row in rows {
                // SAFETY: each row is one item.
                let output = unsafe { output.part(row * width, width) };
                if let Some(seen) = seen_in_place(unfold, input, unfold.first + row) {
                    transpose(simd, seen, unfold.axes[2].dilation * channels, taps, channels, output);
                    continue;
                }
                for first in (0..channels).step_by(STRIP) {
                    let strip = first..channels.min(first + STRIP);
                    gather(unfold, input, unfold.first + row, strip.clone(), room);
                    transpose(simd, room, strip.len(), taps, strip.len(), &mut output[first * taps..]);
                }
            }
        });
    });
}

/// The input from the first tap on, if the signal is a sound whose taps, padded to whole vectors, all lie within it.
#[inline(always)]
fn seen_in_place<'a>(unfold: &Unfold, input: &'a [f32], position: usize) -> Option<&'a [f32]> {
    let [time, height, samples] = &unfold.axes;
    let first = (position * samples.stride).checked_sub(samples.padding[0])?;
    let last = first + (samples.taps.next_multiple_of(PANEL) - 1) * samples.dilation;
    ([*time, *height] == [Axis::pointwise(1); 2] && last < samples.length)
        .then(|| &input[first * unfold.input.width()..])
}

/// Fills `seen` `[taps, strip]` with what the kernel sees of some channels at an output position.
#[inline(always)]
fn gather(unfold: &Unfold, input: &[f32], position: usize, strip: Range<usize>, seen: &mut [f32]) {
    let [time, height, width] = &unfold.axes;
    let (line, column) = (position / width.outputs(), position % width.outputs());
    let (frame, line) = (line / height.outputs(), line % height.outputs());
    let mut seen = seen.chunks_exact_mut(strip.len());
    for time_tap in 0..time.taps {
        for height_tap in 0..height.taps {
            let source = time.source(frame, time_tap).zip(height.source(line, height_tap));
            for (width_tap, seen) in (0..width.taps).zip(&mut seen) {
                let Some(((frame, line), column)) = source.zip(width.source(column, width_tap)) else {
                    seen.fill(0.0);
                    continue;
                };
                let position = (frame * height.length + line) * width.length + column;
                seen.copy_from_slice(&row_of(input, position, unfold.input.width())[strip.clone()]);
            }
        }
    }
}

/// Turns `seen` `[taps, stride]`, padded to whole vectors of taps, into `[channels, taps]` at the start of `output`.
/// What follows in `output` may be overwritten.
#[inline(always)]
fn transpose<S: Simd>(simd: S, seen: &[f32], stride: usize, taps: usize, channels: usize, output: &mut [f32]) {
    let (padded, mut channel) = (taps.next_multiple_of(PANEL), 0);
    while channel + 4 <= channels && (channel + 3) * taps + padded <= output.len() {
        // A channel's last vector spills into the next channels, so it is written before their first ones.
        for tap in (0..padded / PANEL).rev().map(|vector| vector * PANEL) {
            let rows = cast_slice(&seen[tap * stride + channel..]);
            let columns: [Lanes; 4] = cast(simd.transpose(rows, stride * size_of::<f32>()));
            for index in 0..4 {
                output[(channel + index) * taps + tap..][..PANEL].copy_from_slice(&columns[index]);
            }
        }
        channel += 4;
    }
    for channel in channel..channels {
        for (tap, output) in output[channel * taps..][..taps].iter_mut().enumerate() {
            *output = seen[tap * stride + channel];
        }
    }
}
