//! The gated feed-forward block (Shazeer, arXiv:2002.05202).

use dipper_ops::Tensor;
use dipper_ops::operations::{Activation, GatedLinear};
use dipper_stream::StackId;

use super::Pass;
use crate::Result;

/// `down · activation(gate · x, up · x)`
#[derive(Debug)]
pub(crate) struct Mlp {
    pub inner: usize,
    pub activation: Activation,
    pub gate: StackId,
    pub up: StackId,
    pub down: StackId,
}

impl Mlp {
    /// Each tensor of `room` holds at least `[T, inner]`.
    pub fn forward(&self, pass: &mut Pass, input: Tensor, room: [Tensor; 2], output: Tensor) -> Result<()> {
        let [inner, scratch] = room.map(|room| room.view(pass.rows, self.inner));
        let (gate, up) = (pass.weights[self.gate], pass.weights[self.up]);
        pass.record(GatedLinear { input, gate, up, activation: self.activation, scratch, output: inner })?;
        pass.linear(inner, self.down, output).map(drop)
    }
}
