//! KDA's recurrence. A thread takes a head through all rows, so its state stays in the cache.

use std::cell::Ref;

use dipper_ops::Store;
use dipper_ops::math::{exp, sigmoid};
use dipper_ops::operations::DeltaRule;

use super::{Context, row_of};
use crate::memory::{Disjoint, Scratch, carve, prefetch};
use crate::simd::{Simd, vectorised};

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
        let room = &mut scratch.take::<f32>(2 * width);
        let (decay, correction) = (carve(room, width), carve(room, width));
        let (input, bias) = (row_of(self.decay_input, index, width), row_of(self.decay_bias, head, width));
        vectorised!(simd, {
            let (floor, rate, strength) = (self.floor, exp(self.log_rate[head]), sigmoid(self.strength[index]));
            for (decay, (input, bias)) in decay.iter_mut().zip(input.iter().zip(bias)) {
                *decay = DeltaRule::decay(floor, rate, input + bias);
            }
            let query_scale = DeltaRule::inverse_length(query) / (width as f32).sqrt();
            let key_scale = DeltaRule::inverse_length(key);

            // The decayed state is computed twice, so that it is written once.
            correction.fill(0.0);
            for (row, state) in state.chunks_exact(width).enumerate() {
                prefetch(state, 2048);
                let (decay, key) = (decay[row], key[row] * key_scale);
                for (predicted, state) in correction.iter_mut().zip(state) {
                    *predicted = (state * decay).mul_add(key, *predicted);
                }
            }
            for (correction, value) in correction.iter_mut().zip(value.iter_mut()) {
                (*correction, *value) = (strength * (*value - *correction), 0.0);
            }
            for (row, state) in state.chunks_exact_mut(width).enumerate() {
                let (decay, key, query) = (decay[row], key[row] * key_scale, query[row] * query_scale);
                for ((state, value), correction) in state.iter_mut().zip(value.iter_mut()).zip(&*correction) {
                    *state = key.mul_add(*correction, *state * decay);
                    *value = state.mul_add(query, *value);
                }
            }
        });
    }
}
