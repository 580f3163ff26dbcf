//! RMS normalisation.

use super::Definition;
use crate::math::inverse_rms;
use crate::{Store, Tensor};

/// `output = weight ⊙ input / sqrt(mean(input²) + epsilon)`, row by row.
///
/// If `weight` is narrower than a row, only that many leading channels are normalised and the rest are copied. That is
/// how MLA writes its cache.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// `[T, width]`
    pub input: Tensor,
    /// At most `width` values.
    pub weight: Tensor,
    /// Added to the mean square.
    pub epsilon: f32,
    /// `[T, width]`
    pub output: Tensor,
}

impl Norm {
    /// Normalises one row.
    #[inline(always)]
    pub fn row(input: &[f32], weight: &[f32], epsilon: f32, output: &mut [f32]) {
        let (input, rest) = input.split_at(weight.len());
        let inverse = inverse_rms(input, epsilon);
        for ((output, input), weight) in output.iter_mut().zip(input).zip(weight) {
            *output = input * inverse * weight;
        }
        output[weight.len()..].copy_from_slice(rest);
    }
}

impl Definition for Norm {
    fn fits(&self) -> bool {
        self.input.shape() == self.output.shape() && (1..=self.input.width()).contains(&self.weight.size())
    }

    fn reference(&self, store: &Store) {
        let width = self.input.width();
        for (input, output) in store.get(self.input).chunks(width).zip(store.get_mut(self.output).chunks_mut(width)) {
            Self::row(input, &store.get(self.weight), self.epsilon, output);
        }
    }
}
