//! Kimi Delta Attention between its projections, fused.

use super::{Convolve, Definition, DeltaRule, Gate, Norm, Operation};
use crate::{Store, Tensor};

/// For one sequence: convolves the rule's query, key and value, applies the rule, normalises each head and gates it.
/// The query, key and value are left undefined.
#[derive(Clone, Copy, Debug)]
pub struct Kda {
    /// The taps for query, key and value, `[H · d, K]` each.
    pub taps: [Tensor; 3],
    /// `[3 · (K − 1), H · d]`: the three convolutions' histories; updated.
    pub history: Tensor,
    /// The recurrence.
    pub rule: DeltaRule,
    /// `d` values, shared by the heads.
    pub norm: Tensor,
    /// The norm's epsilon.
    pub epsilon: f32,
    /// `[T, H · d]`
    pub gate: Tensor,
    /// `[T, H · d]`
    pub output: Tensor,
}

impl Kda {
    /// The unfused form.
    pub fn parts(&self) -> [Operation; 6] {
        let Self { rule, norm, epsilon, .. } = *self;
        let kept = self.history.rows() / 3;
        let convolve = |index: usize, target| Convolve {
            taps: self.taps[index],
            history: self.history.slice(index * kept..(index + 1) * kept),
            target,
        };
        let by_head = |tensor: Tensor| tensor.view(tensor.size() / norm.size(), norm.size());
        [
            convolve(0, rule.query).into(),
            convolve(1, rule.key).into(),
            convolve(2, rule.value).into(),
            rule.into(),
            Norm { input: by_head(rule.value), weight: norm, epsilon, output: by_head(self.output) }.into(),
            Gate { gate: self.gate, target: self.output }.into(),
        ]
    }
}

impl Definition for Kda {
    fn fits(&self) -> bool {
        self.norm.size() == self.rule.state.width()
            && self.output.shape() == self.rule.value.shape()
            && self.parts().iter().all(|part| part.definition().fits())
    }

    fn reference(&self, store: &Store) {
        self.parts().iter().for_each(|part| part.reference(store));
    }
}
