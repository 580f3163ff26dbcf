//! The first half of a gated feed-forward block, fused.

use super::{Activation, Definition, Glu, Linear, Operation};
use crate::{Store, Tensor, Weights};

/// `output = activation(gate · input, up · input)`.
#[derive(Clone, Copy, Debug)]
pub struct GatedLinear {
    /// `[T, columns]`
    pub input: Tensor,
    /// One matrix `[rows, columns]`.
    pub gate: Weights,
    /// One matrix `[rows, columns]`, in any format.
    pub up: Weights,
    /// How the two products are joined.
    pub activation: Activation,
    /// `[T, rows]`, left undefined.
    pub scratch: Tensor,
    /// `[T, rows]`
    pub output: Tensor,
}

impl GatedLinear {
    /// The unfused form.
    pub fn parts(&self) -> [Operation; 3] {
        [
            Linear::new(self.input, self.gate, self.output).into(),
            Linear::new(self.input, self.up, self.scratch).into(),
            Glu { gate: self.output, up: self.scratch, activation: self.activation }.into(),
        ]
    }
}

impl Definition for GatedLinear {
    fn fits(&self) -> bool {
        self.parts().iter().all(|part| part.definition().fits())
    }

    fn reference(&self, store: &Store) {
        self.parts().iter().for_each(|part| part.reference(store));
    }

    fn weight_bytes(&self) -> usize {
        self.gate.matrix_bytes() + self.up.matrix_bytes()
    }
}
