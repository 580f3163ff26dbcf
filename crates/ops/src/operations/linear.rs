//! Matrix products.

use super::Definition;
use crate::math::{dot, with_fma};
use crate::{Matrix, Store, Tensor, Weights};

/// What becomes of a product's sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    /// `output = sum`
    Store,
    /// `output = factor · sum`
    Scale(f32),
    /// `output += sum`
    Accumulate,
}

impl Epilogue {
    /// Updates one output.
    #[inline(always)]
    pub fn apply(self, sum: f32, output: &mut f32) {
        match self {
            Self::Store => *output = sum,
            Self::Scale(factor) => *output = factor * sum,
            Self::Accumulate => *output += sum,
        }
    }
}

/// `output[t] = weights · input[t]`: each sum is the [`dot`] of a decoded row and an input.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    /// `[T, columns]`
    pub input: Tensor,
    /// One matrix `[rows, columns]`.
    pub weights: Weights,
    /// What becomes of the sums.
    pub epilogue: Epilogue,
    /// `[T, rows]`
    pub output: Tensor,
}

impl Linear {
    /// A product that stores its sums.
    pub fn new(input: Tensor, weights: Weights, output: Tensor) -> Self {
        Self { input, weights, epilogue: Epilogue::Store, output }
    }
}

/// Multiplies `input` `[T, columns]` by a matrix into `output` `[T, rows]`.
pub(super) fn product(matrix: &Matrix, input: &[f32], epilogue: Epilogue, output: &mut [f32]) {
    let mut decoded = vec![0.0; matrix.columns()];
    for row in 0..matrix.rows() {
        matrix.decode_row(row, &mut decoded);
        with_fma(
            #[inline(always)]
            || {
                for (input, output) in input.chunks(matrix.columns()).zip(output.chunks_mut(matrix.rows())) {
                    epilogue.apply(dot(&decoded, input), &mut output[row]);
                }
            },
        );
    }
}

impl Definition for Linear {
    fn fits(&self) -> bool {
        self.weights.count == 1
            && !self.weights.format.is_eight_bit()
            && self.input.width() == self.weights.columns
            && self.output.shape() == [self.input.rows(), self.weights.rows]
    }

    fn reference(&self, store: &Store) {
        let matrix = &store.matrices(self.weights)[0];
        product(matrix, &store.get(self.input), self.epilogue, &mut store.get_mut(self.output));
    }

    fn weight_bytes(&self) -> usize {
        self.weights.matrix_bytes()
    }
}
