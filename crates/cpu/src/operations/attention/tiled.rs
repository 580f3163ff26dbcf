//! Attention for many queries on a key head, as in a prompt or a clip.
//!
//! A head's keys and values lie a whole row of heads apart, where the caches hold few of them, and a long sequence's fit
//! in no cache at all. So each block is copied once, and then meets up to a thousand queries.

use std::ops::Range;

use dipper_ops::PANEL;
use dipper_ops::operations::Attention;

use super::{Bundle, HEADER, Inputs, clear, merge, wide};
use crate::memory::{Disjoint, carve, prefetch};
use crate::operations::Context;
use crate::product::outer;
use crate::simd::{Lanes, Simd, vectorised, with_tile};

/// With fewer bundles on a key head, a copy costs more than it saves.
const LEAST_BUNDLES: usize = 4;
/// The most channels of a key and a value together. A block of wider ones would leave the second-level cache.
const MOST_CHANNELS: usize = 320;
/// The most vectors of queries and running summaries that a task keeps.
const MOST_KEPT: usize = 17 << 10;
/// Smaller tasks even out the threads, above all under a causal mask.
const TASKS_PER_THREAD: usize = 4;
/// How many positions ahead of the copy are fetched.
const AHEAD: usize = 8;

pub fn suits(inputs: &Inputs) -> bool {
    let widths = [inputs.attention.key_width(), inputs.attention.value_width()];
    inputs.sharing >= LEAST_BUNDLES * PANEL && !widths.contains(&0) && widths[0] + widths[1] <= MOST_CHANNELS
}

pub fn run<S: Simd>(context: &mut Context<S>, inputs: &Inputs, cost: usize, output: &Disjoint<f32>) {
    let (simd, attention, bundles) = (context.simd, inputs.attention, inputs.sharing.div_ceil(PANEL));
    let (width, size) = (attention.key_width(), HEADER + attention.value_width());
    let wanted = (TASKS_PER_THREAD * context.pool.threads()).div_ceil(attention.key_heads);
    let parts = wanted.min(bundles / LEAST_BUNDLES).max(bundles.div_ceil(MOST_KEPT / (width + size)));
    context.pool.deal(attention.key_heads * parts, cost, &|tasks, scratch| {
        let copied = Attention::BLOCK / PANEL * (width + attention.value_width());
        let room = &mut scratch.take(MOST_KEPT + copied + size + wide::room(attention));
        let (kept, copy, summary) = (carve(room, MOST_KEPT), carve(room, copied), carve(room, size));
        let (keys, values) = copy.as_flattened_mut().split_at_mut(Attention::BLOCK * width);
        for task in tasks {
            let start = |task: usize| task * bundles / parts;
            let (numbers, last) = (start(task)..start(task + 1), inputs.bundle(start(task + 1) - 1));
            for (number, kept) in numbers.clone().zip(kept.chunks_mut(width + size)) {
                wide::pack_queries(&inputs.bundle(number), &mut kept[..width]);
                clear(&mut kept[width..]);
            }
            for block in 0..last.blocks() {
                let length = last.positions(block).len();
                vectorised!(simd, copy_block::<S>(&last, last.positions(block), keys, values));
                for (number, kept) in numbers.clone().zip(kept.chunks_mut(width + size)) {
                    let (bundle, (queries, running)) = (inputs.bundle(number), kept.split_at_mut(width));
                    if block < bundle.blocks() {
                        let shares = wide::share(simd, &bundle, queries, (keys, width), block, room, summary);
                        gather(simd, shares, values, length, &mut summary[HEADER..]);
                        merge(simd, running, summary);
                    }
                }
            }
            for (number, kept) in numbers.zip(kept.chunks_mut(width + size)) {
                // SAFETY: each bundle is in one task.
                unsafe { inputs.bundle(number).finish(simd, &mut kept[width..], output) };
            }
        }
    });
}

/// Copies the keys as `[positions, channels]`, and the values as `[tiles, positions, channels of a tile]`.
#[inline(always)]
fn copy_block<S: Simd>(bundle: &Bundle, positions: Range<usize>, keys: &mut [f32], values: &mut [f32]) {
    let (attention, length) = (bundle.inputs.attention, positions.len());
    let (key_stride, value_stride) = (attention.keys.width(), attention.values.width());
    let (all_keys, all_values, value_width) = (bundle.keys(0), bundle.values(0), attention.value_width());
    for (index, (position, copy)) in positions.zip(keys.chunks_exact_mut(attention.key_width())).enumerate() {
        let key = &all_keys[position * key_stride..][..copy.len()];
        let value = &all_values[position * value_stride..][..value_width];
        prefetch(key, AHEAD * key_stride * size_of::<f32>());
        prefetch(value, AHEAD * value_stride * size_of::<f32>());
        copy.copy_from_slice(key);
        let tiles = value.chunks_exact(S::FLOAT_TILE);
        let rest = tiles.remainder();
        for (tile, channels) in tiles.enumerate() {
            values[(tile * length + index) * S::FLOAT_TILE..][..S::FLOAT_TILE].copy_from_slice(channels);
        }
        values[(value_width - rest.len()) * length + index * rest.len()..][..rest.len()].copy_from_slice(rest);
    }
}

/// Fills `channels` with the positions' shares of the copied `values`, which have `length` positions.
fn gather<S: Simd>(simd: S, shares: &[Lanes], values: &[f32], length: usize, channels: &mut [Lanes]) {
    for (values, channels) in values.chunks(S::FLOAT_TILE * length).zip(channels.chunks_mut(S::FLOAT_TILE)) {
        with_tile!(N = channels.len(), S::FLOAT_TILE, {
            vectorised!(simd, {
                outer::store(simd, outer::accumulate(simd, [simd.splat(0.0); N], shares, values, [N, 1]), channels);
            })
        });
    }
}
