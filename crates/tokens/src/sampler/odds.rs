//! Log-probabilities, as the APIs report them.

use super::{Rank, maximum};

/// The log-probability of `chosen`, and the `top` likeliest ids with theirs, the likeliest first.
pub fn log_probabilities(logits: &[f32], chosen: u32, top: usize) -> (f32, Vec<(u32, f32)>) {
    let best = maximum(logits);
    let total = logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
    // JSON has no minus infinity.
    let of = |id: usize| logits.get(id).map_or(f32::MIN, |logit| (logit - best - total).max(f32::MIN));
    let mut likeliest: Vec<Rank> = Vec::with_capacity(top + 1);
    for rank in logits.iter().enumerate().map(|(id, logit)| Rank::new(*logit, id)) {
        if likeliest.len() < top || likeliest.last().is_some_and(|last| rank < *last) {
            likeliest.insert(likeliest.partition_point(|other| *other < rank), rank);
            likeliest.truncate(top);
        }
    }
    (of(chosen as usize), likeliest.iter().map(|rank| (rank.id() as u32, of(rank.id()))).collect())
}
