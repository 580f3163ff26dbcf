//! KDA's short causal convolution.

use super::Definition;
use crate::math::silu;
use crate::{Store, Tensor};

/// `target[t, c] = silu(Σⱼ taps[c, j] · input[t − (K − 1) + j, c])` for one sequence, by fused multiply-adds in the order
/// of `j`. Rows before the first come from `history`.
#[derive(Clone, Copy, Debug)]
pub struct Convolve {
    /// `[channels, K]`, with `K` from 2 to [`MOST_TAPS`](Self::MOST_TAPS). The last tap meets the current row.
    pub taps: Tensor,
    /// `[K − 1, channels]`: the latest inputs, oldest first; updated.
    pub history: Tensor,
    /// `[T, channels]`: the input, replaced by the output.
    pub target: Tensor,
}

impl Convolve {
    /// The longest kernel. Kimi's have 4 taps.
    pub const MOST_TAPS: usize = 8;
}

impl Definition for Convolve {
    fn fits(&self) -> bool {
        let [channels, taps] = self.taps.shape();
        (2..=Self::MOST_TAPS).contains(&taps)
            && self.history.shape() == [taps - 1, channels]
            && self.target.width() == channels
    }

    fn reference(&self, store: &Store) {
        let [channels, tap_count] = self.taps.shape();
        let (mut history, mut target) = (store.get_mut::<f32>(self.history), store.get_mut::<f32>(self.target));
        let inputs = [&*history, &*target].concat(); // [K − 1 + T, channels]
        let taps = store.get::<f32>(self.taps);
        for (index, output) in target.iter_mut().enumerate() {
            let taps = &taps[index % channels * tap_count..][..tap_count];
            let window = inputs[index..].iter().step_by(channels);
            *output = silu(taps.iter().zip(window).fold(0.0, |sum, (tap, input)| tap.mul_add(*input, sum)));
        }
        history.copy_from_slice(&inputs[target.len()..]);
    }
}
