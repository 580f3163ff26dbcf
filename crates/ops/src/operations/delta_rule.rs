//! KDA's recurrence: the gated delta rule with a decay for each key channel.

use super::Definition;
use crate::math::{dot, exp, sigmoid, softplus};
use crate::{Store, Tensor};

/// For one sequence, row after row and for each head, with `q` and `k` scaled to unit length:
///
/// ```text
/// state[i, :] *= decay[i]
/// state += k ⊗ sigmoid(strength) · (value − stateᵀk)
/// value = stateᵀq / sqrt(d)
/// ```
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule {
    /// `[T, H · d]`
    pub query: Tensor,
    /// `[T, H · d]`
    pub key: Tensor,
    /// `[T, H · d]`, replaced by the output.
    pub value: Tensor,
    /// `[T, H · d]`: see [`decay`](Self::decay).
    pub decay_input: Tensor,
    /// `H · d` values, added to `decay_input`.
    pub decay_bias: Tensor,
    /// `H` values: the logarithm of each head's rate of decay.
    pub log_rate: Tensor,
    /// The lowest logarithm of a decay, if there is one.
    pub decay_floor: Option<f32>,
    /// `[T, H]`
    pub strength: Tensor,
    /// `[H · d, d]`: for each head a matrix `[key, value]`; updated.
    pub state: Tensor,
}

impl DeltaRule {
    /// `1 / length` of a query or key.
    #[inline(always)]
    pub fn inverse_length(values: &[f32]) -> f32 {
        1.0 / (dot(values, values) + 1e-6).sqrt()
    }

    /// The factor by which a key channel's row of the state shrinks, for `z = decay_input + decay_bias`.
    #[inline(always)]
    pub fn decay(floor: Option<f32>, rate: f32, z: f32) -> f32 {
        exp(match floor {
            Some(floor) => floor * sigmoid(rate * z),
            None => -rate * softplus(z),
        })
    }

    /// One row of one head, with `query` and `key` already scaled. Both sums over the keys run in order.
    fn step(query: &[f32], key: &[f32], decay: &[f32], strength: f32, state: &mut [f32], value: &mut [f32]) {
        let width = value.len();
        for (column, value) in value.iter_mut().enumerate() {
            let mut predicted = 0.0;
            for row in 0..width {
                state[row * width + column] *= decay[row];
                predicted = state[row * width + column].mul_add(key[row], predicted);
            }
            let correction = strength * (*value - predicted);
            *value = 0.0;
            for row in 0..width {
                state[row * width + column] = key[row].mul_add(correction, state[row * width + column]);
                *value = state[row * width + column].mul_add(query[row], *value);
            }
        }
    }
}

impl Definition for DeltaRule {
    fn fits(&self) -> bool {
        let ([rows, heads], head_width) = (self.strength.shape(), self.state.width());
        let width = heads * head_width;
        [self.query, self.key, self.value, self.decay_input].iter().all(|tensor| tensor.shape() == [rows, width])
            && [self.decay_bias.size(), self.log_rate.size(), self.state.rows()] == [width, heads, width]
    }

    fn reference(&self, store: &Store) {
        let (heads, width) = (self.strength.width(), self.state.width());
        let [query, key, decay_input, decay_bias, log_rate, strength] =
            [self.query, self.key, self.decay_input, self.decay_bias, self.log_rate, self.strength]
                .map(|tensor| store.get::<f32>(tensor));
        let mut state = store.get_mut::<f32>(self.state);
        let scaled = |values: &[f32], factor: f32| values.iter().map(|value| value * factor).collect::<Vec<_>>();
        for (index, value) in store.get_mut::<f32>(self.value).chunks_mut(width).enumerate() {
            let (head, channels) = (index % heads, index * width..(index + 1) * width);
            let (query, key) = (&query[channels.clone()], &key[channels.clone()]);
            let query = scaled(query, Self::inverse_length(query) / (width as f32).sqrt());
            let key = scaled(key, Self::inverse_length(key));
            let decay: Vec<f32> = (decay_input[channels].iter().zip(&decay_bias[head * width..]))
                .map(|(input, bias)| Self::decay(self.decay_floor, exp(log_rate[head]), input + bias))
                .collect();
            let state = &mut state[head * width * width..][..width * width];
            Self::step(&query, &key, &decay, sigmoid(strength[index]), state, value);
        }
    }
}
