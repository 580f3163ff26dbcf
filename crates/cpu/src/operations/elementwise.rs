//! Operations that treat each value on its own.

use dipper_ops::math::sigmoid;
use dipper_ops::operations::{Activate, Add, Clamp, Gate, Glu};

use super::{Context, row_of};
use crate::simd::Simd;

pub fn activate<S: Simd>(context: &mut Context<S>, &Activate { function, target }: &Activate) {
    context.for_rows(
        target,
        8,
        #[inline(always)]
        |_, target| function.apply(target),
    );
}

pub fn add<S: Simd>(context: &mut Context<S>, &Add { input, scale, target }: &Add) {
    let input = &*context.store.get::<f32>(input);
    context.for_rows(
        target,
        2,
        #[inline(always)]
        |row, target| {
            for (input, target) in row_of(input, row, target.len()).iter().zip(target) {
                *target += scale * input;
            }
        },
    );
}

pub fn clamp<S: Simd>(context: &mut Context<S>, clamp: &Clamp) {
    context.for_rows(
        clamp.target,
        1,
        #[inline(always)]
        |_, target| clamp.apply(target),
    );
}

pub fn gate<S: Simd>(context: &mut Context<S>, &Gate { gate, target }: &Gate) {
    let gate = &*context.store.get(gate);
    context.for_rows(
        target,
        4,
        #[inline(always)]
        |row, target| gate_row(row_of(gate, row, target.len()), target),
    );
}

#[inline(always)]
pub fn gate_row(gate: &[f32], target: &mut [f32]) {
    for (target, gate) in target.iter_mut().zip(gate) {
        *target *= sigmoid(*gate);
    }
}

pub fn glu<S: Simd>(context: &mut Context<S>, &Glu { gate, up, activation }: &Glu) {
    let up = &*context.store.get(up);
    context.for_rows(
        gate,
        8,
        #[inline(always)]
        |row, gate| activation.apply(gate, row_of(up, row, gate.len())),
    );
}
