//! Kimi Delta Attention between its projections, fused: a thread takes a head from the convolutions to the gate.

use dipper_ops::operations::{Kda, Norm};

use super::convolve::Convolution;
use super::delta_rule::Gates;
use super::elementwise::gate_row;
use super::{Context, row_of};
use crate::memory::Disjoint;
use crate::simd::{Simd, vectorised};

pub fn run<S: Simd>(context: &mut Context<S>, kda: &Kda) {
    let (simd, store, rule) = (context.simd, context.store, &kda.rule);
    let ([rows, heads], width) = (rule.strength.shape(), rule.state.width());
    let (taps, gates) = (kda.taps.map(|taps| store.get(taps)), Gates::borrow(store, rule));
    let (norm, gate, gates) = (&*store.get(kda.norm), &*store.get(kda.gate), Gates::new(rule, &gates));
    let written = [rule.query, rule.key, rule.value, rule.state, kda.history, kda.output];
    let mut written = written.map(|tensor| store.get_mut(tensor));
    let [query, key, value, state, history, output] = &written.each_mut().map(|values| Disjoint::new(values));
    let convolutions = [(0, query), (1, key), (2, value)].map(|(index, target)| {
        let first_kept = index * (kda.history.rows() / 3);
        Convolution { taps: &taps[index], history, first_kept, target, rows, width: heads * width }
    });

    context.pool.spread(heads, 4 * rows * rule.state.size(), &|range, scratch| {
        for head in range {
            for convolution in &convolutions {
                // SAFETY: each head is one item, and these are its channels.
                unsafe { convolution.apply(simd, head * width..(head + 1) * width, scratch) };
            }
            // SAFETY: as above.
            let state = unsafe { state.part(head * width * width, width * width) };
            for index in (head..rows * heads).step_by(heads) {
                // SAFETY: as above.
                let [query, key, value, output] =
                    [query, key, value, output].map(|all| unsafe { all.part(index * width, width) });
                gates.step(simd, index, [query, key], value, state, scratch);
                vectorised!(simd, {
                    Norm::row(value, norm, kda.epsilon, output);
                    gate_row(row_of(gate, index, width), output);
                });
            }
        }
    });
}
