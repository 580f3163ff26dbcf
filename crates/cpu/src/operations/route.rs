//! Chooses each row's experts.

use dipper_ops::operations::Route;

use super::{Context, row_of};
use crate::memory::Disjoint;
use crate::simd::{Simd, vectorised};

pub fn run<S: Simd>(context: &mut Context<S>, route: &Route) {
    let (simd, store, [rows, experts], chosen) =
        (context.simd, context.store, route.logits.shape(), route.choices.width());
    let (logits, bias) = (&*store.get(route.logits), route.bias.map(|bias| store.get(bias)));
    let (mut choices, mut weights) = (store.get_mut(route.choices), store.get_mut(route.weights));
    let (bias, choices, weights) = (bias.as_deref(), Disjoint::new(&mut choices), Disjoint::new(&mut weights));
    context.pool.spread(rows, 8 * logits.len() * chosen, &|range, scratch| {
        let work = scratch.take(2 * experts);
        vectorised!(simd, {
            for row in range {
                // SAFETY: each row is one item.
                let (choices, weights) =
                    unsafe { (choices.part(row * chosen, chosen), weights.part(row * chosen, chosen)) };
                route.row(row_of(logits, row, experts), bias, work, choices, weights);
            }
        });
    });
}
