//! Hit rates of the cache's policy and of two yardsticks on a recorded routing trace.

use std::collections::BTreeSet;

use serde::Serialize;

use super::directory::{Directory, Key};

/// The shares of a trace's requests that found their expert in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct HitRates {
    /// With the policy that the engine uses.
    pub policy: f64,
    /// Evicting the expert whose last use is oldest.
    pub least_recently_used: f64,
    /// Evicting the expert whose next use is furthest off, which takes knowledge of the future.
    pub optimum: f64,
}

/// Replays `trace`, expert ids of `shape` [tokens, layers, chosen], from cold, with one pool of `slots` for all layers
/// and no prefetch. A layer's requests all meet the same cache, and evictions follow them.
///
/// # Panics
///
/// If the trace does not have that shape, or an id is not below `experts_per_layer`.
pub fn replay(trace: &[u32], shape: [usize; 3], experts_per_layer: usize, slots: usize) -> HitRates {
    let [tokens, layers, chosen] = shape;
    assert_eq!(trace.len(), tokens * layers * chosen, "the trace does not have the shape {shape:?}");
    if trace.is_empty() {
        return HitRates { policy: 0.0, least_recently_used: 0.0, optimum: 0.0 };
    }
    let share = |hits: usize| hits as f64 / trace.len() as f64;
    let policy = share(policy_hits(trace, layers, chosen, Directory::new(slots, layers, experts_per_layer)));

    // Each request as an index into [layer, expert].
    let index = |(time, &expert): (usize, &u32)| time / chosen % layers * experts_per_layer + expert as usize;
    let requests: Vec<_> = trace.iter().enumerate().map(index).collect();
    let experts = layers * experts_per_layer;
    let (mut next_use, mut upcoming) = (vec![0; requests.len()], vec![usize::MAX; experts]);
    for (time, &expert) in requests.iter().enumerate().rev() {
        next_use[time] = std::mem::replace(&mut upcoming[expert], time);
    }
    HitRates {
        policy,
        least_recently_used: share(ranked_hits(&requests, chosen, experts, slots, |time| time)),
        optimum: share(ranked_hits(&requests, chosen, experts, slots, |time| usize::MAX - next_use[time])),
    }
}

fn policy_hits(trace: &[u32], layers: usize, chosen: usize, mut directory: Directory) -> usize {
    let mut hits = 0;
    for (experts, layer) in trace.chunks(chosen).zip((0..layers).cycle()) {
        directory.note_use(layer, experts);
        let keys = experts.iter().map(|&expert| Key { layer, expert: expert as usize });
        let missing: Vec<_> = keys.filter(|&key| directory.find(key).is_none()).collect();
        hits += chosen - missing.len();
        for key in missing {
            directory.admit(key);
        }
    }
    hits
}

/// The hits of a cache that ranks an expert by the time of its latest request, and evicts the lowest rank.
fn ranked_hits(
    requests: &[usize],
    chosen: usize,
    experts: usize,
    slots: usize,
    rank: impl Fn(usize) -> usize,
) -> usize {
    let (mut held, mut ranks, mut hits) = (BTreeSet::new(), vec![0; experts], 0);
    for (time, &expert) in requests.iter().enumerate() {
        hits += usize::from(held.remove(&(ranks[expert], expert)));
        ranks[expert] = rank(time);
        held.insert((ranks[expert], expert));
        while (time + 1) % chosen == 0 && held.len() > slots {
            held.pop_first();
        }
    }
    hits
}

#[cfg(test)]
mod tests {
    use safetensors::{Dtype, SafeTensors};

    use super::*;

    /// Replays a stored trace with a cache of `percent` of its experts.
    fn replay_file(path: &str, name: &str, experts_per_layer: usize, percent: usize) -> HitRates {
        let bytes = std::fs::read(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
        assert_eq!(tensor.dtype(), Dtype::U8);
        let trace: Vec<u32> = tensor.data().iter().map(|&id| id.into()).collect();
        let shape: [usize; 3] = tensor.shape().try_into().unwrap();
        let rates = replay(&trace, shape, experts_per_layer, shape[1] * experts_per_layer * percent / 100);
        println!("{name} at {percent}%: {rates:.4?}");
        rates
    }

    #[test]
    fn a_cycle_longer_than_the_cache_defeats_least_recently_used() {
        let rates = |slots| replay(&[0; 30], [10, 3, 1], 1, slots);
        assert_eq!(rates(0), HitRates { policy: 0.0, least_recently_used: 0.0, optimum: 0.0 });
        assert_eq!(rates(2), HitRates { policy: 0.6, least_recently_used: 0.0, optimum: 0.6 });
        assert_eq!(rates(3), HitRates { policy: 0.9, least_recently_used: 0.9, optimum: 0.9 });
    }

    #[test]
    fn the_policy_beats_least_recently_used_on_granite() {
        for name in ["manual", "essay", "code"] {
            for percent in [2, 5, 10, 20, 25, 33] {
                let rates = replay_file("../../fixtures/routing/granite.safetensors", name, 32, percent);
                assert!(rates.least_recently_used < rates.policy && rates.policy < rates.optimum);
            }
        }
    }

    #[test]
    #[ignore = "needs ../shared"]
    fn the_policy_meets_its_targets_on_kimi_linear() {
        let path = "../../../shared/kimi-k3/released/routing-traces.safetensors";
        // The yardsticks' figures come from an independent simulation.
        for (percent, target, least_recently_used, optimum) in
            [(2, 0.27, 0.0, 0.434), (5, 0.43, 0.356, 0.605), (10, 0.56, 0.543, 0.717), (20, 0.68, 0.669, 0.822)]
        {
            let rates = replay_file(path, "kimi_linear_48b", 256, percent);
            assert!(rates.policy >= target);
            assert!((rates.least_recently_used - least_recently_used).abs() < 0.001);
            assert!((rates.optimum - optimum).abs() < 0.001);
        }
    }
}
