//! KDA's recurrence. A thread takes a head through all rows, so its state stays in the cache.

use std::cell::Ref;

use dipper_ops::math::{exp, sigmoid};
use dipper_ops::operations::DeltaRule;
use dipper_ops::{PANEL, Store};

use super::{Context, row_of};
use crate::memory::{Disjoint, Scratch, carve, prefetch};
use crate::simd::{Simd, vectorised};

/// The columns of a state whose sums stay in registers.
const STRIP: usize = 32;

pub fn run<S: Simd>(context: &mut Context<S>, rule: &DeltaRule) {
    let (simd, store, [rows, heads], width) = (context.simd, context.store, rule.strength.shape(), rule.state.width());
    let (query, key, gates) = (&*store.get(rule.query), &*store.get(rule.key), Gates::borrow(store, rule));
    let (mut value, mut state) = (store.get_mut(rule.value), store.get_mut(rule.state));
    let (value, state, gates) = (Disjoint::new(&mut value), Disjoint::new(&mut state), Gates::new(rule, &gates));
    context.pool.spread(heads, 4 * rows * rule.state.size(), &|range, scratch| {
        for head in range {
            for index in (head..rows * heads).step_by(heads) {
                // SAFETY: each head is one item.
                let (state, value) =
                    unsafe { (state.part(head * width * width, width * width), value.part(index * width, width)) };
                gates.step(
                    simd,
                    index,
                    [row_of(query, index, width), row_of(key, index, width)],
                    value,
                    state,
                    scratch,
                );
            }
        }
    });
}

/// The inputs that set how fast the state forgets and learns.
pub struct Gates<'a> {
    decay_input: &'a [f32],
    decay_bias: &'a [f32],
    log_rate: &'a [f32],
    strength: &'a [f32],
    floor: Option<f32>,
}

impl<'a> Gates<'a> {
    pub fn borrow(store: &'a Store, rule: &DeltaRule) -> [Ref<'a, [f32]>; 4] {
        [rule.decay_input, rule.decay_bias, rule.log_rate, rule.strength].map(|tensor| store.get(tensor))
    }

    pub fn new(rule: &DeltaRule, [decay_input, decay_bias, log_rate, strength]: &'a [Ref<[f32]>; 4]) -> Self {
        Self { decay_input, decay_bias, log_rate, strength, floor: rule.decay_floor }
    }

    /// Takes one head through one row. `index` is `row · H + head`.
    pub fn step<S: Simd>(
        &self,
        simd: S,
        index: usize,
        [query, key]: [&[f32]; 2],
        value: &mut [f32],
        state: &mut [f32],
        scratch: &mut Scratch,
    ) {
        let (width, head) = (value.len(), index % self.log_rate.len());
        let room = &mut scratch.take::<f32>(3 * width);
        let (decay, unit_query, unit_key) = (carve(room, width), carve(room, width), carve(room, width));
        let (input, bias) = (row_of(self.decay_input, index, width), row_of(self.decay_bias, head, width));
        vectorised!(simd, {
            let (floor, rate, strength) = (self.floor, exp(self.log_rate[head]), sigmoid(self.strength[index]));
            for (decay, (input, bias)) in decay.iter_mut().zip(input.iter().zip(bias)) {
                *decay = DeltaRule::decay(floor, rate, input + bias);
            }
            scale(query, DeltaRule::inverse_length(query) / (width as f32).sqrt(), unit_query);
            scale(key, DeltaRule::inverse_length(key), unit_key);

            let last = index + self.log_rate.len() >= self.strength.len();
            let step = Step { query: unit_query, key: unit_key, decay, strength, last };
            let (strips, rest) = value.as_chunks_mut::<STRIP>();
            for (strip, value) in strips.iter_mut().enumerate() {
                step.strip(simd, strip * STRIP, state, value);
            }
            for (column, value) in (width - rest.len()..).zip(rest) {
                step.column(column, state, value);
            }
        });
    }
}

#[inline(always)]
fn scale(values: &[f32], factor: f32, scaled: &mut [f32]) {
    for (scaled, value) in scaled.iter_mut().zip(values) {
        *scaled = value * factor;
    }
}

/// One row's update of a head's state, whose columns do not depend on each other.
struct Step<'a> {
    query: &'a [f32],
    key: &'a [f32],
    decay: &'a [f32],
    strength: f32,
    /// Whether this is the head's last row.
    last: bool,
}

impl Step<'_> {
    /// Updates the columns from `first`. The decayed state is computed twice, so that it is written once.
    #[inline(always)]
    fn strip<S: Simd>(&self, simd: S, first: usize, state: &mut [f32], value: &mut [f32; STRIP]) {
        const VECTORS: usize = STRIP / PANEL;
        let (width, value) = (self.key.len(), value.as_chunks_mut().0);
        let mut sums = [simd.splat(0.0); VECTORS];
        for row in 0..width {
            if self.last {
                // This strip's share of the next head's state, in the order of its addresses.
                prefetch(&state[first * width + row * STRIP..][..STRIP], size_of_val(state));
            }
            let (decay, key) = (simd.splat(self.decay[row]), simd.splat(self.key[row]));
            let state = state[row * width + first..][..STRIP].as_chunks().0;
            for index in 0..VECTORS {
                sums[index] = simd.mul_add(simd.mul(simd.load(&state[index]), decay), key, sums[index]);
            }
        }
        let mut corrections = sums;
        for index in 0..VECTORS {
            let error = simd.mul_add(sums[index], simd.splat(-1.0), simd.load(&value[index]));
            (corrections[index], sums[index]) = (simd.mul(simd.splat(self.strength), error), simd.splat(0.0));
        }
        for row in 0..width {
            let (decay, key, query) =
                (simd.splat(self.decay[row]), simd.splat(self.key[row]), simd.splat(self.query[row]));
            let state = state[row * width + first..][..STRIP].as_chunks_mut().0;
            for index in 0..VECTORS {
                let updated = simd.mul_add(key, corrections[index], simd.mul(simd.load(&state[index]), decay));
                (state[index], sums[index]) = (simd.lanes(updated), simd.mul_add(updated, query, sums[index]));
            }
        }
        for index in 0..VECTORS {
            value[index] = simd.lanes(sums[index]);
        }
    }

    /// The same for one column past the last whole strip.
    #[inline(always)]
    fn column(&self, column: usize, state: &mut [f32], value: &mut f32) {
        let (width, mut predicted) = (self.key.len(), 0.0);
        for row in 0..width {
            predicted = (state[row * width + column] * self.decay[row]).mul_add(self.key[row], predicted);
        }
        let correction = self.strength * (std::mem::take(value) - predicted);
        for row in 0..width {
            let state = &mut state[row * width + column];
            *state = self.key[row].mul_add(correction, *state * self.decay[row]);
            *value = state.mul_add(self.query[row], *value);
        }
    }
}
