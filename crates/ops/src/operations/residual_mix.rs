//! Attention residuals (AttnRes): a layer reads a learned mix of earlier blocks' sums.

use super::Definition;
use crate::math::{dot, exp, inverse_rms};
use crate::{Store, Tensor};

/// `output = Σ softmax(score)ᵢ · uᵢ` with `scoreᵢ = (norm ⊙ projection) · uᵢ / rms(uᵢ)`, where the candidates `u` are a
/// row's saved sums and then its running sum.
#[derive(Clone, Copy, Debug)]
pub struct ResidualMix {
    /// `[blocks · T, width]`, block after block; from 1 to [`MOST_SAVED`](Self::MOST_SAVED) blocks.
    pub saved: Tensor,
    /// `[T, width]`
    pub running: Tensor,
    /// `width` values.
    pub norm: Tensor,
    /// `width` values.
    pub projection: Tensor,
    /// Added to the mean square.
    pub epsilon: f32,
    /// `[T, width]`
    pub output: Tensor,
}

impl ResidualMix {
    /// The most saved sums. Kimi K3 has 8.
    pub const MOST_SAVED: usize = 127;

    /// Mixes one row. `direction` is `norm ⊙ projection`.
    #[inline(always)]
    pub fn row<'a>(
        candidates: impl Iterator<Item = &'a [f32]> + Clone,
        direction: &[f32],
        epsilon: f32,
        output: &mut [f32],
    ) {
        let mut scores = [0.0; Self::MOST_SAVED + 1];
        let mut count = 0;
        for candidate in candidates.clone() {
            scores[count] = dot(candidate, direction) * inverse_rms(candidate, epsilon);
            count += 1;
        }
        let scores = &mut scores[..count];
        let largest = scores.iter().copied().fold(f32::MIN, f32::max);
        let mut total = 0.0;
        for score in scores.iter_mut() {
            *score = exp(*score - largest);
            total += *score;
        }
        output.fill(0.0);
        for (candidate, score) in candidates.zip(scores) {
            let share = *score / total;
            for (sum, value) in output.iter_mut().zip(candidate) {
                *sum = share.mul_add(*value, *sum);
            }
        }
    }
}

impl Definition for ResidualMix {
    fn fits(&self) -> bool {
        let [rows, width] = self.running.shape();
        let blocks = self.saved.rows() / rows.max(1);
        (1..=Self::MOST_SAVED).contains(&blocks)
            && self.saved.shape() == [blocks * rows, width]
            && [self.norm.size(), self.projection.size()] == [width; 2]
            && self.output.shape() == [rows, width]
    }

    fn reference(&self, store: &Store) {
        let [rows, width] = self.running.shape();
        let [saved, running, norm, projection] =
            [self.saved, self.running, self.norm, self.projection].map(|tensor| store.get::<f32>(tensor));
        let direction: Vec<f32> = norm.iter().zip(&*projection).map(|(norm, projection)| norm * projection).collect();
        for (row, output) in store.get_mut(self.output).chunks_mut(width).enumerate() {
            let candidates = saved.chunks(width).skip(row).step_by(rows).chain([&running[row * width..][..width]]);
            Self::row(candidates, &direction, self.epsilon, output);
        }
    }
}
