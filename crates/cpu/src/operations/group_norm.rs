//! Group normalisation, one frame after another.

use dipper_ops::math::{LANES, sum_lanes};
use dipper_ops::operations::GroupNorm;

use super::{Context, row_of};
use crate::memory::Disjoint;
use crate::pool::Pool;
use crate::simd::{Simd, vectorised};

pub fn run<S: Simd>(context: &mut Context<S>, norm: &GroupNorm) {
    let (simd, store, pool) = (context.simd, context.store, &mut *context.pool);
    let (channels, size) = (norm.input.width(), norm.input.size() / norm.frames);
    let (input, weight, bias) = (store.get::<f32>(norm.input), &*store.get(norm.weight), &*store.get(norm.bias));
    let (means, inverses) = context.shared.take(2 * channels).split_at_mut(channels);
    for (frame, output) in input.chunks(size).zip(store.get_mut::<f32>(norm.output).chunks_mut(size)) {
        // The output is not needed yet, and has room for the blocks' sums however large the frame is.
        let sums = &mut output[..(size / channels).div_ceil(GroupNorm::BLOCK) * channels];
        sum_blocks(simd, pool, frame, channels, None, sums);
        average(sums, norm.groups, size, means);
        sum_blocks(simd, pool, frame, channels, Some(means), sums);
        average(sums, norm.groups, size, inverses);
        inverses.iter_mut().for_each(|variance| *variance = 1.0 / (*variance + norm.epsilon).sqrt());

        let output = Disjoint::new(output);
        pool.spread(size / channels, 8 * size, &|pixels, _| {
            vectorised!(simd, {
                let (means, inverses) = (&means[..channels], &inverses[..channels]);
                let (weight, bias) = (&weight[..channels], &bias[..channels]);
                for pixel in pixels {
                    // SAFETY: each pixel is one item.
                    let output = unsafe { output.part(pixel * channels, channels) };
                    let input = row_of(frame, pixel, channels);
                    for at in 0..channels {
                        output[at] = GroupNorm::value(input[at], means[at], inverses[at], weight[at], bias[at]);
                    }
                }
            });
        });
    }
}

/// Fills `sums` `[blocks, channels]` with the sums of the values, or of their squared distances from the `means`.
fn sum_blocks<S: Simd>(
    simd: S,
    pool: &mut Pool,
    frame: &[f32],
    channels: usize,
    means: Option<&[f32]>,
    sums: &mut [f32],
) {
    let (blocks, size, parts) = (sums.len() / channels, GroupNorm::BLOCK * channels, Disjoint::new(sums));
    pool.spread(blocks, size_of_val(frame), &|blocks, _| {
        vectorised!(simd, {
            for block in blocks {
                // SAFETY: each block is one item.
                let sums = unsafe { parts.part(block * channels, channels) };
                sums.fill(0.0);
                for pixel in frame[block * size..].chunks_exact(channels).take(GroupNorm::BLOCK) {
                    if let Some(means) = means {
                        for ((sum, value), mean) in sums.iter_mut().zip(pixel).zip(means) {
                            *sum = (value - mean).mul_add(value - mean, *sum);
                        }
                    } else {
                        for (sum, value) in sums.iter_mut().zip(pixel) {
                            *sum += value;
                        }
                    }
                }
            }
        });
    });
}

/// Gives each channel its group's mean, from the `sums` `[blocks, channels]` of a frame of `size` values.
fn average(sums: &[f32], groups: usize, size: usize, means: &mut [f32]) {
    let (channels, members) = (means.len(), means.len() / groups);
    for (group, means) in means.chunks_mut(members).enumerate() {
        let mut lanes = [0.0; LANES];
        for (index, sum) in sums.chunks(channels).flat_map(|block| row_of(block, group, members)).enumerate() {
            lanes[index % LANES] += sum;
        }
        means.fill(sum_lanes(lanes) / (size / groups) as f32);
    }
}
