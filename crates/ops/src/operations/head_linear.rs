//! A small product for each head, with which MLA moves queries into its compressed space and results out of it.

use super::linear::product;
use super::{Definition, Epilogue};
use crate::{Format, Store, Tensor, Weights};

/// `output[t, h] = [weights[h] · input[t, h, ..columns] | input[t, h, columns..]]`.
#[derive(Clone, Copy, Debug)]
pub struct HeadLinear {
    /// `[T, H · (columns + carried)]`
    pub input: Tensor,
    /// `H` matrices `[rows, columns]` of F32 or BF16.
    pub weights: Weights,
    /// `[T, H · (rows + carried)]`
    pub output: Tensor,
}

impl HeadLinear {
    /// The number of channels at the end of each head that are copied.
    pub fn carried(&self) -> usize {
        (self.input.width() / self.weights.count).saturating_sub(self.weights.columns)
    }
}

impl Definition for HeadLinear {
    fn fits(&self) -> bool {
        let Weights { count, rows, columns, format, .. } = self.weights;
        matches!(format, Format::F32 | Format::Bf16)
            && self.input.width() == count * (columns + self.carried())
            && self.output.shape() == [self.input.rows(), count * (rows + self.carried())]
    }

    fn reference(&self, store: &Store) {
        let Weights { rows, columns, .. } = self.weights;
        let (input, mut output) = (store.get::<f32>(self.input), store.get_mut::<f32>(self.output));
        let heads = input.chunks(columns + self.carried()).zip(output.chunks_mut(rows + self.carried()));
        for ((input, output), matrix) in heads.zip(store.matrices(self.weights).iter().cycle()) {
            product(matrix, &input[..columns], Epilogue::Store, &mut output[..rows]);
            output[rows..].copy_from_slice(&input[columns..]);
        }
    }

    fn weight_bytes(&self) -> usize {
        self.weights.count * self.weights.matrix_bytes()
    }
}
