//! Runs the chosen experts, and adds their results up.
//!
//! The two steps are apart so that experts can run in any order, as they arrive from disk, while the sum keeps one.

use super::linear::product;
use super::{Activation, Definition, Epilogue};
use crate::{Store, Tensor, Weights};

/// `output[t, j] = down[e] · activation(gate[e] · input[t], up[e] · input[t])` with `e = choices[t, j] − first`.
///
/// The stacks hold the experts `first..first + count`. Where another was chosen, the output is left as it is.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    /// `[T, width]`
    pub input: Tensor,
    /// `[T, k]` of `u32`, distinct within a row.
    pub choices: Tensor,
    /// The id of the first expert in the stacks.
    pub first: usize,
    /// `count` matrices `[inner, width]`.
    pub gate: Weights,
    /// `count` matrices `[inner, width]`, in the format of `gate`.
    pub up: Weights,
    /// `count` matrices `[width, inner]`, in any format.
    pub down: Weights,
    /// How gate and up are joined.
    pub activation: Activation,
    /// `[T · k, inner]`, left undefined.
    pub scratch: Tensor,
    /// `[T · k, width]`
    pub output: Tensor,
}

impl Definition for Experts {
    fn fits(&self) -> bool {
        let (pairs, width, inner) = (self.choices.size(), self.input.width(), self.gate.rows);
        let shape = |weights: Weights| [weights.count, weights.rows, weights.columns];
        let count = self.gate.count;
        [self.gate, self.up, self.down].map(shape)
            == [[count, inner, width], [count, inner, width], [count, width, inner]]
            && self.gate.format == self.up.format
            && self.choices.rows() == self.input.rows()
            && self.scratch.shape() == [pairs, inner]
            && self.output.shape() == [pairs, width]
    }

    fn reference(&self, store: &Store) {
        let width = self.input.width();
        let (input, mut output) = (store.get::<f32>(self.input), store.get_mut::<f32>(self.output));
        let (mut gate, mut up) = (vec![0.0; self.gate.rows], vec![0.0; self.gate.rows]);
        for (pair, choice) in store.get::<u32>(self.choices).iter().enumerate() {
            let expert = (*choice as usize).wrapping_sub(self.first);
            if expert < self.gate.count {
                let input = &input[pair / self.choices.width() * width..][..width];
                product(&store.matrices(self.gate)[expert], input, Epilogue::Store, &mut gate);
                product(&store.matrices(self.up)[expert], input, Epilogue::Store, &mut up);
                self.activation.apply(&mut gate, &up);
                product(
                    &store.matrices(self.down)[expert],
                    &gate,
                    Epilogue::Store,
                    &mut output[pair * width..][..width],
                );
            }
        }
    }

    /// Right for one row. Several rows may share experts, and then read less.
    fn weight_bytes(&self) -> usize {
        self.gate.count.min(self.choices.size()) * (2 * self.gate.matrix_bytes() + self.down.matrix_bytes())
    }
}

/// `output[t] = Σ weights[t, j] · results[t, j]`, by fused multiply-adds in the order of `j`.
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    /// `[T · k, width]`
    pub results: Tensor,
    /// `[T, k]`
    pub weights: Tensor,
    /// `[T, width]`
    pub output: Tensor,
}

impl Combine {
    /// Adds up `results` `[k, width]` for one row.
    #[inline(always)]
    pub fn row(results: &[f32], weights: &[f32], output: &mut [f32]) {
        output.fill(0.0);
        for (result, weight) in results.chunks_exact(output.len()).zip(weights) {
            for (sum, value) in output.iter_mut().zip(result) {
                *sum = weight.mul_add(*value, *sum);
            }
        }
    }
}

impl Definition for Combine {
    fn fits(&self) -> bool {
        self.results.shape() == [self.weights.size(), self.output.width()] && self.weights.rows() == self.output.rows()
    }

    fn reference(&self, store: &Store) {
        let (chosen, width) = (self.weights.width(), self.output.width());
        let (results, weights) = (store.get(self.results), store.get(self.weights));
        let inputs = results.chunks(chosen * width).zip(weights.chunks(chosen));
        for ((results, weights), output) in inputs.zip(store.get_mut(self.output).chunks_mut(width)) {
            Self::row(results, weights, output);
        }
    }
}
