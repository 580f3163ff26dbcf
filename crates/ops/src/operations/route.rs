//! Chooses each row's experts.

use super::Definition;
use crate::math::{exp, sigmoid, sum};
use crate::{Store, Tensor};

/// How a router's logits become probabilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// Each on its own.
    Sigmoid,
    /// Over all experts.
    Softmax,
}

/// Picks the `k` experts with the largest `probability + bias`, best first and the lower id on a tie, and weighs each by
/// `scale · probability`. The bias only selects. Even from NaN logits, the choices are distinct and valid.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// `[T, experts]`
    pub logits: Tensor,
    /// How logits become probabilities.
    pub scoring: Scoring,
    /// One value for each expert.
    pub bias: Option<Tensor>,
    /// Whether the chosen probabilities are first divided by their sum.
    pub renormalise: bool,
    /// The factor of the weights.
    pub scale: f32,
    /// `[T, k]` of `u32`.
    pub choices: Tensor,
    /// `[T, k]`
    pub weights: Tensor,
}

impl Route {
    /// Routes one row. `work` has two values for each expert.
    #[inline(always)]
    pub fn row(
        &self,
        logits: &[f32],
        bias: Option<&[f32]>,
        work: &mut [f32],
        choices: &mut [u32],
        weights: &mut [f32],
    ) {
        let (probabilities, ranks) = work.split_at_mut(logits.len());
        match self.scoring {
            Scoring::Sigmoid => {
                for (probability, logit) in probabilities.iter_mut().zip(logits) {
                    *probability = sigmoid(*logit);
                }
            }
            Scoring::Softmax => {
                let largest = logits.iter().copied().fold(f32::MIN, f32::max);
                for (probability, logit) in probabilities.iter_mut().zip(logits) {
                    *probability = exp(logit - largest);
                }
                let total = sum(probabilities);
                probabilities.iter_mut().for_each(|probability| *probability /= total);
            }
        }
        // NaN ranks lowest, and a chosen expert lower still.
        for (expert, rank) in ranks.iter_mut().enumerate() {
            *rank = (probabilities[expert] + bias.map_or(0.0, |bias| bias[expert])).max(f32::MIN);
        }
        let mut total = 0.0;
        for (choice, weight) in choices.iter_mut().zip(weights.iter_mut()) {
            let best = (1..ranks.len()).fold(0, |best, expert| if ranks[expert] > ranks[best] { expert } else { best });
            ranks[best] = f32::NEG_INFINITY;
            (*choice, *weight) = (best as u32, probabilities[best]);
            total += *weight;
        }
        let divisor = if self.renormalise { total + 1e-20 } else { 1.0 };
        weights.iter_mut().for_each(|weight| *weight = *weight / divisor * self.scale);
    }
}

impl Definition for Route {
    fn fits(&self) -> bool {
        let experts = self.logits.width();
        self.choices.shape() == self.weights.shape()
            && self.choices.rows() == self.logits.rows()
            && (1..=experts).contains(&self.choices.width())
            && self.bias.is_none_or(|bias| bias.size() == experts)
    }

    fn reference(&self, store: &Store) {
        let (experts, chosen) = (self.logits.width(), self.choices.width());
        let bias = self.bias.map(|bias| store.get(bias));
        let (mut choices, mut weights) = (store.get_mut(self.choices), store.get_mut(self.weights));
        let mut work = vec![0.0; 2 * experts];
        let outputs = choices.chunks_mut(chosen).zip(weights.chunks_mut(chosen));
        for (logits, (choices, weights)) in store.get(self.logits).chunks(experts).zip(outputs) {
            self.row(logits, bias.as_deref(), &mut work, choices, weights);
        }
    }
}
