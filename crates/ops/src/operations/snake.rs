//! The periodic activation of audio autoencoders (Ziyin and others, 2020), plain or anti-aliased as in BigVGAN.

use super::Definition;
use crate::math::sine_squared;
use crate::{Store, Tensor};

/// `output = input + amplitude · sin²(frequency · input)`, with a frequency and an amplitude for each channel.
///
/// With `filters`, the signal is upsampled twofold before and downsampled after. Indices are clamped to the signal, and
/// sums are fused multiply-adds in the order of `k`:
///
/// ```text
/// u[m] = 2 · Σ up[k] · input[(m + 5 − k) / 2]     over the k for which m + 5 − k is even
/// output[i] = Σ down[k] · snake(u[2i + k − 5])
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Snake {
    /// `[samples, channels]`
    pub input: Tensor,
    /// `channels` values.
    pub frequencies: Tensor,
    /// `channels` values.
    pub amplitudes: Tensor,
    /// `up` and `down`, of [`TAPS`](Self::TAPS) values each.
    pub filters: Option<[Tensor; 2]>,
    /// `[samples, channels]`
    pub output: Tensor,
}

impl Snake {
    /// The length of each filter.
    pub const TAPS: usize = 12;
    /// The taps before a filter's centre.
    pub const DELAY: usize = Self::TAPS / 2 - 1;

    /// The activation of one value.
    #[inline(always)]
    pub fn value(input: f32, frequency: f32, amplitude: f32) -> f32 {
        amplitude.mul_add(sine_squared(frequency * input), input)
    }
}

impl Definition for Snake {
    fn fits(&self) -> bool {
        self.input.size() > 0
            && self.input.shape() == self.output.shape()
            && [self.frequencies.size(), self.amplitudes.size()] == [self.input.width(); 2]
            && self.filters.iter().flatten().all(|filter| filter.size() == Self::TAPS)
    }

    fn reference(&self, store: &Store) {
        let [input, frequencies, amplitudes] =
            [self.input, self.frequencies, self.amplitudes].map(|tensor| store.get::<f32>(tensor));
        let filters = self.filters.map(|filters| filters.map(|filter| store.get::<f32>(filter)));
        let ([samples, channels], mut output) = (self.input.shape(), store.get_mut::<f32>(self.output));
        for channel in 0..channels {
            let at = |sample: usize| input[sample.min(samples - 1) * channels + channel];
            let snake = |value| Self::value(value, frequencies[channel], amplitudes[channel]);
            let outputs = output[channel..].iter_mut().step_by(channels).enumerate();
            let Some([up, down]) = &filters else {
                outputs.for_each(|(sample, output)| *output = snake(at(sample)));
                continue;
            };
            let upsampled = |index: usize| {
                let taps = ((index + Self::DELAY) % 2..Self::TAPS).step_by(2);
                2.0 * taps.fold(0.0, |sum, tap| up[tap].mul_add(at((index + Self::DELAY).saturating_sub(tap) / 2), sum))
            };
            let doubled: Vec<f32> = (0..2 * samples).map(upsampled).map(snake).collect();
            for (sample, output) in outputs {
                let index = |tap: usize| (2 * sample + tap).saturating_sub(Self::DELAY).min(2 * samples - 1);
                *output = (0..Self::TAPS).fold(0.0, |sum, tap| down[tap].mul_add(doubled[index(tap)], sum));
            }
        }
    }
}
