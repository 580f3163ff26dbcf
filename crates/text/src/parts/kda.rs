//! Kimi Delta Attention (Kimi Linear, arXiv:2510.26692): a recurrent state of fixed size in place of a cache.

use dipper_ops::Tensor;
use dipper_ops::operations::{self, DeltaRule};
use dipper_stream::{StackId, StateShape, VectorId};

use super::{Pass, Projection, Span};
use crate::Result;

#[derive(Debug)]
pub(crate) struct Kda {
    pub heads: usize,
    pub head_width: usize,
    /// The length of the convolutions.
    pub tap_count: usize,
    pub decay_floor: Option<f32>,
    pub epsilon: f32,
    /// For query, key and value.
    pub projections: [StackId; 3],
    pub taps: [VectorId; 3],
    pub decay: Projection,
    pub decay_bias: VectorId,
    pub log_rate: VectorId,
    pub strength: StackId,
    pub gate: Projection,
    pub norm: VectorId,
    pub output: StackId,
}

impl Kda {
    /// The convolutions' histories, and each head's matrix.
    pub fn state(&self) -> StateShape {
        let width = self.heads * self.head_width;
        StateShape { fixed: vec![[3 * (self.tap_count - 1), width], [width, self.head_width]], caches: Vec::new() }
    }

    pub fn work(&self) -> [usize; 7] {
        let width = self.heads * self.head_width;
        [width, width, width, width, width, width, self.heads]
    }

    pub fn forward(&self, pass: &mut Pass, spans: &[Span], input: Tensor, output: Tensor) -> Result<()> {
        let [query, key, value, decay, gate, mixed, strength] = pass.work(self.work());
        for (matrix, room) in self.projections.into_iter().zip([query, key, value]) {
            pass.linear(input, matrix, room)?;
        }
        pass.project(input, &self.decay, mixed, decay)?;
        pass.project(input, &self.gate, mixed, gate)?;
        pass.linear(input, self.strength, strength)?;
        pass.for_each(spans, |pass, span| {
            pass.record(operations::Kda {
                taps: self.taps.map(|taps| pass.weights[taps]),
                history: span.state.fixed[0],
                rule: DeltaRule {
                    query: span.of(query),
                    key: span.of(key),
                    value: span.of(value),
                    decay_input: span.of(decay),
                    decay_bias: pass.weights[self.decay_bias],
                    log_rate: pass.weights[self.log_rate],
                    decay_floor: self.decay_floor,
                    strength: span.of(strength),
                    state: span.state.fixed[1],
                },
                norm: pass.weights[self.norm],
                epsilon: self.epsilon,
                gate: span.of(gate),
                output: span.of(mixed),
            })
        })?;
        pass.linear(mixed, self.output, output).map(drop)
    }
}
