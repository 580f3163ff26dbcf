//! Group normalisation of each frame on its own, with the SiLU that always follows it.

use super::Definition;
use crate::math::{silu, sum};
use crate::{Store, Tensor};

/// `output = silu((input − mean) / sqrt(variance + epsilon) ⊙ weight + bias)`, with the mean and the variance of a
/// frame's group of consecutive channels.
///
/// Each channel is first added up over blocks of [`BLOCK`](Self::BLOCK) pixels, in order. The [`sum`] of those, ordered
/// `[block][channel]`, is the group's. The variance is a second such pass, over the squares of `input − mean`.
#[derive(Clone, Copy, Debug)]
pub struct GroupNorm {
    /// `[frames · pixels, channels]`
    pub input: Tensor,
    /// The number of frames.
    pub frames: usize,
    /// The number of groups.
    pub groups: usize,
    /// `channels` values.
    pub weight: Tensor,
    /// `channels` values.
    pub bias: Tensor,
    /// Added to the variance.
    pub epsilon: f32,
    /// `[frames · pixels, channels]`
    pub output: Tensor,
}

impl GroupNorm {
    /// The pixels in a block.
    pub const BLOCK: usize = 256;

    /// One output, given its group's mean and `1 / sqrt(variance + epsilon)`.
    #[inline(always)]
    pub fn value(input: f32, mean: f32, inverse: f32, weight: f32, bias: f32) -> f32 {
        silu(((input - mean) * inverse).mul_add(weight, bias))
    }

    /// The mean over a group of what `add` adds for each value of `frame` `[pixels, channels]`.
    fn mean(&self, frame: &[f32], group: usize, add: impl Fn(f32, f32) -> f32) -> f32 {
        let (channels, size) = (self.input.width(), self.input.width() / self.groups);
        let mut sums = Vec::new();
        for block in frame.chunks(Self::BLOCK * channels) {
            let channel_sum = |channel: usize| block[channel..].iter().step_by(channels).copied().fold(0.0, &add);
            sums.extend((group * size..(group + 1) * size).map(channel_sum));
        }
        sum(&sums) / (frame.len() / self.groups) as f32
    }
}

impl Definition for GroupNorm {
    fn fits(&self) -> bool {
        let [rows, channels] = self.input.shape();
        self.input.size() > 0
            && self.output.shape() == [rows, channels]
            && rows.is_multiple_of(self.frames)
            && channels.is_multiple_of(self.groups)
            && [self.weight.size(), self.bias.size()] == [channels; 2]
    }

    fn reference(&self, store: &Store) {
        let [input, weight, bias] = [self.input, self.weight, self.bias].map(|tensor| store.get::<f32>(tensor));
        let (channels, frame_size) = (self.input.width(), self.input.size() / self.frames);
        for (frame, output) in input.chunks(frame_size).zip(store.get_mut::<f32>(self.output).chunks_mut(frame_size)) {
            let statistics = |group| {
                let mean = self.mean(frame, group, |sum, value| sum + value);
                let variance = self.mean(frame, group, |sum, value| (value - mean).mul_add(value - mean, sum));
                (mean, 1.0 / (variance + self.epsilon).sqrt())
            };
            let statistics: Vec<_> = (0..self.groups).map(statistics).collect();
            for (index, (output, input)) in output.iter_mut().zip(frame).enumerate() {
                let channel = index % channels;
                let (mean, inverse) = statistics[channel / (channels / self.groups)];
                *output = Self::value(*input, mean, inverse, weight[channel], bias[channel]);
            }
        }
    }
}
