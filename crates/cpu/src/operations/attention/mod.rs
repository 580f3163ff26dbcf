//! Attention within one sequence.
//!
//! Queries are taken up to 16 at a time, as a [`Bundle`] with a lane for each. What a bundle has gathered
//! from some positions is a *summary*: a vector of largest scores, one of totals, and one for each channel of the output.

mod narrow;
mod tiled;
mod wide;

use std::ops::Range;

use dipper_ops::math::exp;
use dipper_ops::operations::Attention;
use dipper_ops::{Arithmetic, PANEL};

use super::{Context, row_of};
use crate::memory::{Disjoint, SHARED_BYTES, carve};
use crate::simd::{Lanes, Simd, vectorised};

/// Up to this many queries on a key head are better taken one by one than in a vector of mostly idle lanes.
const MOST_NARROW_QUERIES: usize = 4;
/// A position's channels that are read together at least, where the heads allow: shorter runs waste the memory's rate.
const LEAST_RUN: usize = 256;
/// With fewer bundles for each thread, the blocks of positions are shared out too.
const BUNDLES_PER_THREAD: usize = 4;
/// The vectors of a summary that come before the channels.
const HEADER: usize = 2;

/// A call's inputs, and how its queries are bundled. They are numbered by key head, then by row, then by head.
struct Inputs<'a> {
    attention: &'a Attention,
    arithmetic: Arithmetic,
    query: &'a [f32],
    keys: &'a [f32],
    values: &'a [f32],
    /// The number of queries on a key head.
    sharing: usize,
    /// The number of key heads in a bundle: one, unless the queries are few enough for [`narrow`].
    span: usize,
}

struct Bundle<'a> {
    inputs: &'a Inputs<'a>,
    count: usize,
    /// Each query's `row · heads + head`.
    indices: [usize; PANEL],
    key_heads: [usize; PANEL],
    /// The number of positions that each query sees. The last sees the most.
    visible: [usize; PANEL],
}

impl Inputs<'_> {
    fn bundles(&self) -> usize {
        self.attention.key_heads.div_ceil(self.span) * self.sharing.div_ceil(PANEL)
    }

    fn bundle(&self, number: usize) -> Bundle<'_> {
        let &Self { attention, sharing, span, .. } = self;
        let group = attention.heads / attention.key_heads;
        let key_head = number / sharing.div_ceil(PANEL) * span;
        let first = key_head * sharing + number % sharing.div_ceil(PANEL) * PANEL;
        let count = PANEL.min(attention.key_heads.min(key_head + span) * sharing - first);
        let mut bundle = Bundle { inputs: self, count, indices: [0; _], key_heads: [0; _], visible: [0; _] };
        for lane in 0..PANEL {
            // Idle lanes repeat the last query.
            let query = first + lane.min(count - 1);
            let (key_head, row) = (query / sharing, query % sharing / group);
            bundle.indices[lane] = row * attention.heads + key_head * group + query % group;
            bundle.key_heads[lane] = key_head;
            bundle.visible[lane] = attention.positions_seen(row);
        }
        bundle
    }
}

impl Bundle<'_> {
    #[inline(always)]
    fn query(&self, lane: usize) -> &[f32] {
        row_of(self.inputs.query, self.indices[lane], self.inputs.attention.key_width())
    }

    /// The keys, from the first channel that a query reads.
    #[inline(always)]
    fn keys(&self, lane: usize) -> &[f32] {
        &self.inputs.keys[self.key_heads[lane] * self.inputs.attention.key_width()..]
    }

    /// The values, from the first channel that a query reads.
    #[inline(always)]
    fn values(&self, lane: usize) -> &[f32] {
        &self.inputs.values[self.key_heads[lane] * self.inputs.attention.value_stride()..]
    }

    fn blocks(&self) -> usize {
        self.visible[PANEL - 1].div_ceil(Attention::BLOCK)
    }

    /// The positions of a block that any query sees.
    fn positions(&self, block: usize) -> Range<usize> {
        block * Attention::BLOCK..self.visible[PANEL - 1].min((block + 1) * Attention::BLOCK)
    }

    /// The vectors of room that [`summarise`](Self::summarise) needs.
    fn room(attention: &Attention) -> usize {
        wide::room(attention).max(narrow::room(attention))
    }

    /// Summarises one block. `room` is as the last call for this bundle left it, unless this is the `first`.
    fn summarise<S: Simd>(&self, simd: S, block: usize, first: bool, room: &mut [Lanes], summary: &mut [Lanes]) {
        if self.inputs.sharing <= MOST_NARROW_QUERIES {
            return narrow::summarise(simd, self, self.positions(block), room, summary);
        }
        if first {
            wide::pack_queries(self, room);
        }
        wide::summarise(simd, self, block, room, summary);
    }

    /// Writes the results.
    ///
    /// # Safety
    ///
    /// No other thread may finish this bundle.
    unsafe fn finish<S: Simd>(&self, simd: S, summary: &mut [Lanes], output: &Disjoint<f32>) {
        let (totals, channels) = (summary[1], &mut summary[HEADER..]);
        vectorised!(simd, {
            for channel in channels.iter_mut() {
                for lane in 0..PANEL {
                    channel[lane] /= totals[lane];
                }
            }
        });
        for lane in 0..self.count {
            // SAFETY: a query is in one bundle only.
            let output = unsafe { output.part(self.indices[lane] * channels.len(), channels.len()) };
            output.iter_mut().zip(&*channels).for_each(|(output, channel)| *output = channel[lane]);
        }
    }
}

/// Makes the summary of no positions.
fn clear(summary: &mut [Lanes]) {
    summary.fill([0.0; PANEL]);
    summary[0] = [f32::MIN; PANEL];
}

/// Adds the summary of the next block to that of the positions before it.
fn merge<S: Simd>(simd: S, running: &mut [Lanes], block: &[Lanes]) {
    vectorised!(simd, {
        let (mut largest, block_largest) = (running[0], block[0]);
        let (mut earlier, mut later) = ([0.0; PANEL], [0.0; PANEL]);
        for lane in 0..PANEL {
            let merged = largest[lane].max(block_largest[lane]);
            (earlier[lane], later[lane]) = (exp(largest[lane] - merged), exp(block_largest[lane] - merged));
            largest[lane] = merged;
        }
        running[0] = largest;
        let (earlier, later) = (simd.load(&earlier), simd.load(&later));
        for (running, block) in running[1..].iter_mut().zip(&block[1..]) {
            *running = simd.lanes(simd.mul_add(later, simd.load(block), simd.mul(earlier, simd.load(running))));
        }
    });
}

pub fn run<S: Simd>(context: &mut Context<S>, attention: &Attention) {
    let (simd, store) = (context.simd, context.store);
    let [query, keys, values] = &[attention.query, attention.keys, attention.values].map(|tensor| store.get(tensor));
    let (threads, sharing) = (context.pool.threads(), attention.query.rows() * attention.heads / attention.key_heads);
    let span = attention.key_heads.div_ceil(threads).max(LEAST_RUN / attention.key_width().max(1));
    let span = if (1..=MOST_NARROW_QUERIES).contains(&sharing) { span.min(PANEL / sharing) } else { 1 };
    let inputs = Inputs { attention, arithmetic: context.arithmetic, query, keys, values, sharing, span };
    let mut output = store.get_mut(attention.output);
    let output = Disjoint::new(&mut output);

    let (bundles, size) = (inputs.bundles(), HEADER + attention.value_width());
    let blocks = attention.keys.rows().div_ceil(Attention::BLOCK);
    let block_cost = 4 * bundles * span * attention.keys.rows().min(Attention::BLOCK) * (attention.key_width() + size);
    if tiled::suits(&inputs) {
        return tiled::run(context, &inputs, blocks * block_cost, &output);
    }
    // The blocks whose summaries fit in the shared scratch, beside the running ones.
    let wave = (SHARED_BYTES / size_of::<Lanes>() / (bundles * size).max(1)).saturating_sub(1).min(blocks);
    if wave > 1 && threads > 1 && bundles < BUNDLES_PER_THREAD * threads {
        let waves = (0..blocks).step_by(wave).map(|first| first..blocks.min(first + wave));
        return waves.for_each(|wave| run_wave(context, &inputs, wave, block_cost, &output));
    }
    context.pool.spread(bundles, blocks * block_cost, &|range, scratch| {
        let room = &mut scratch.take(2 * size + Bundle::room(attention));
        let (running, summary) = (carve(room, size), carve(room, size));
        for number in range {
            let bundle = inputs.bundle(number);
            clear(running);
            for block in 0..bundle.blocks() {
                bundle.summarise(simd, block, block == 0, room, summary);
                merge(simd, running, summary);
            }
            // SAFETY: each bundle is one item.
            unsafe { bundle.finish(simd, running, &output) };
        }
    });
}

/// Summarises some blocks side by side, then merges them into the running summaries, which start the shared scratch.
fn run_wave<S: Simd>(
    context: &mut Context<S>,
    inputs: &Inputs,
    blocks: Range<usize>,
    block_cost: usize,
    output: &Disjoint<f32>,
) {
    let (simd, attention) = (context.simd, inputs.attention);
    let (bundles, size) = (inputs.bundles(), HEADER + attention.value_width());
    let (running, summaries) = context.shared.take((1 + blocks.len()) * bundles * size).split_at_mut(bundles * size);

    let parts = Disjoint::new(summaries); // [bundles, blocks, size]
    context.pool.spread(bundles * blocks.len(), blocks.len() * block_cost, &|range, scratch| {
        let room = scratch.take(Bundle::room(attention));
        for item in range.clone() {
            let (bundle, block) = (inputs.bundle(item / blocks.len()), blocks.start + item % blocks.len());
            if block < bundle.blocks() {
                // SAFETY: each summary is one item.
                let summary = unsafe { parts.part(item * size, size) };
                bundle.summarise(simd, block, item == range.start || block == blocks.start, room, summary);
            }
        }
    });

    let running = Disjoint::new(running);
    context.pool.spread(bundles, size_of_val(summaries), &|range, _| {
        for number in range {
            // SAFETY: each bundle is one item.
            let (bundle, running) = (inputs.bundle(number), unsafe { running.part(number * size, size) });
            if blocks.start == 0 {
                clear(running);
            }
            let summaries = row_of(summaries, number, blocks.len() * size).chunks(size);
            summaries.take(bundle.blocks().saturating_sub(blocks.start)).for_each(|block| merge(simd, running, block));
            if blocks.contains(&(bundle.blocks() - 1)) {
                // SAFETY: as above.
                unsafe { bundle.finish(simd, running, output) };
            }
        }
    });
}
