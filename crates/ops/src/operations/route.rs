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

/// Limits a row's choices to some groups of consecutive experts (DeepSeek-V3, arXiv:2412.19437): those whose two largest
/// `probability + bias` have the largest sum, and the lower group on a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Groups {
    /// The number of groups, at most [`MOST`](Self::MOST). Each has two or more experts.
    pub count: usize,
    /// How many of them a row may choose from. Together they have `k` or more experts.
    pub kept: usize,
}

impl Groups {
    /// The most groups. DeepSeek-V3 has 8.
    pub const MOST: usize = 64;

    /// Ranks the experts of the other groups below all else.
    #[inline(always)]
    fn exclude_others(self, ranks: &mut [f32]) {
        let (size, mut scores) = (ranks.len() / self.count, [0.0; Self::MOST]);
        for (score, group) in scores.iter_mut().zip(ranks.chunks(size)) {
            let take = |(best, second): (f32, f32), rank: &f32| (best.max(*rank), second.max(best.min(*rank)));
            let (best, second) = group.iter().fold((f32::MIN, f32::MIN), take);
            *score = best + second;
        }
        for (group, ranks) in ranks.chunks_mut(size).enumerate() {
            let beats =
                |rival: &usize| scores[*rival] > scores[group] || (scores[*rival] == scores[group] && *rival < group);
            if (0..self.count).filter(beats).count() >= self.kept {
                ranks.fill(f32::NEG_INFINITY);
            }
        }
    }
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
    /// Without them, any expert may be chosen.
    pub groups: Option<Groups>,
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
        if let Some(groups) = self.groups {
            groups.exclude_others(ranks);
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
            && self.groups.is_none_or(|Groups { count, kept }| {
                (1..=Groups::MOST.min(experts / 2)).contains(&count)
                    && experts.is_multiple_of(count)
                    && kept <= count
                    && self.choices.width() <= kept * (experts / count)
            })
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
