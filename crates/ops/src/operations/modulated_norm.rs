//! RMS and layer normalisation, with the shift and scale by which a diffusion transformer feels the timestep.

use super::Definition;
use crate::math::{inverse_rms, sum};
use crate::{Store, Tensor};

/// RMS normalisation with a gain, or, if it has a bias, layer normalisation.
#[derive(Clone, Copy, Debug)]
pub struct Normalisation {
    /// `width` values.
    pub weight: Tensor,
    /// `width` values. With them, a row's mean is taken away first.
    pub bias: Option<Tensor>,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// The shift and the scale that each row takes from two small tables.
#[derive(Clone, Copy, Debug)]
pub struct Modulation {
    /// `[T, 1]` of `u32`. The caller has checked that each is a row of the tables.
    pub choices: Tensor,
    /// `[entries, width]`
    pub shifts: Tensor,
    /// `[entries, width]`
    pub scales: Tensor,
}

/// `output[t] = norm(input[t]) ⊙ (1 + scale) + shift`.
#[derive(Clone, Copy, Debug)]
pub struct ModulatedNorm {
    /// `[T, width]`
    pub input: Tensor,
    /// How each row is normalised.
    pub norm: Normalisation,
    /// Without it, scale and shift are 0.
    pub modulation: Option<Modulation>,
    /// `[T, width]`
    pub output: Tensor,
}

impl ModulatedNorm {
    /// Normalises one row.
    #[inline(always)]
    pub fn normalise(input: &[f32], weight: &[f32], bias: Option<&[f32]>, epsilon: f32, output: &mut [f32]) {
        let mean = if bias.is_some() { sum(input) / input.len() as f32 } else { 0.0 };
        for (output, input) in output.iter_mut().zip(input) {
            *output = input - mean;
        }
        let inverse = inverse_rms(output, epsilon);
        for (output, weight) in output.iter_mut().zip(weight) {
            *output = *output * inverse * weight;
        }
        for (output, bias) in output.iter_mut().zip(bias.unwrap_or_default()) {
            *output += bias;
        }
    }

    /// Modulates one row.
    #[inline(always)]
    pub fn modulate(shift: &[f32], scale: &[f32], row: &mut [f32]) {
        for ((value, shift), scale) in row.iter_mut().zip(shift).zip(scale) {
            *value = value.mul_add(1.0 + scale, *shift);
        }
    }
}

impl Definition for ModulatedNorm {
    fn fits(&self) -> bool {
        let [rows, width] = self.input.shape();
        self.output.shape() == [rows, width]
            && self.norm.weight.size() == width
            && self.norm.bias.is_none_or(|bias| bias.size() == width)
            && self.modulation.is_none_or(|Modulation { choices, shifts, scales }| {
                choices.shape() == [rows, 1] && shifts.width() == width && scales.shape() == shifts.shape()
            })
    }

    fn reference(&self, store: &Store) {
        let (width, Normalisation { weight, bias, epsilon }) = (self.input.width(), self.norm);
        let (bias, mut output) = (bias.map(|bias| store.get(bias)), store.get_mut(self.output));
        for (input, output) in store.get(self.input).chunks(width).zip(output.chunks_mut(width)) {
            Self::normalise(input, &store.get(weight), bias.as_deref(), epsilon, output);
        }
        if let Some(Modulation { choices, shifts, scales }) = self.modulation {
            for (choice, row) in store.get::<u32>(choices).iter().zip(output.chunks_mut(width)) {
                let entry = *choice as usize..*choice as usize + 1;
                Self::modulate(&store.get(shifts.slice(entry.clone())), &store.get(scales.slice(entry)), row);
            }
        }
    }
}
