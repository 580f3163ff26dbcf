//! Matrix products with a bias.

use super::{Definition, Linear, Operation};
use crate::{Store, Tensor, Weights};

/// `target[t] += bias`.
#[derive(Clone, Copy, Debug)]
pub struct AddBias {
    /// `width` values.
    pub bias: Tensor,
    /// `[T, width]`, updated.
    pub target: Tensor,
}

impl Definition for AddBias {
    fn fits(&self) -> bool {
        self.bias.size() == self.target.width()
    }

    fn reference(&self, store: &Store) {
        let bias = store.get::<f32>(self.bias);
        for (target, bias) in store.get_mut::<f32>(self.target).iter_mut().zip(bias.iter().cycle()) {
            *target += bias;
        }
    }
}

/// `output[t] = weights · input[t] + bias`.
#[derive(Clone, Copy, Debug)]
pub struct Affine {
    /// `[T, columns]`
    pub input: Tensor,
    /// One matrix `[rows, columns]`.
    pub weights: Weights,
    /// `rows` values.
    pub bias: Tensor,
    /// `[T, rows]`
    pub output: Tensor,
}

impl Affine {
    /// The unfused form.
    pub fn parts(&self) -> [Operation; 2] {
        [
            Linear::new(self.input, self.weights, self.output).into(),
            AddBias { bias: self.bias, target: self.output }.into(),
        ]
    }
}

impl Definition for Affine {
    fn fits(&self) -> bool {
        self.parts().iter().all(|part| part.definition().fits())
    }

    fn reference(&self, store: &Store) {
        self.parts().iter().for_each(|part| part.reference(store));
    }

    fn weight_bytes(&self) -> usize {
        self.weights.matrix_bytes()
    }
}

/// A linear layer: a matrix, and perhaps a bias.
#[derive(Clone, Copy, Debug)]
pub struct Projection {
    /// One matrix `[rows, columns]`.
    pub weights: Weights,
    /// `rows` values.
    pub bias: Option<Tensor>,
}

impl Projection {
    /// The operation that projects `input` `[T, columns]` into `output` `[T, rows]`.
    pub fn apply(self, input: Tensor, output: Tensor) -> Operation {
        match self.bias {
            Some(bias) => Affine { input, weights: self.weights, bias, output }.into(),
            None => Linear::new(input, self.weights, output).into(),
        }
    }
}
