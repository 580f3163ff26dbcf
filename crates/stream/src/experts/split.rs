//! Divides a layer's experts between the link to the GPU and the CPU's threads, so that both end together.
//!
//! The rates are measured while both work, since they compete for the host's memory. The CPU's time is known exactly.
//! The link's is known only if it ends last, so a side that has not been timed is assumed to be a little faster each
//! time, until it gets enough work to show.

/// How far an estimate moves towards a measurement, as a power of their ratio.
const STEP: f64 = 0.25;
/// The largest ratio that is believed, so that one interruption does little harm.
const LARGEST_RATIO: f64 = 4.0;
/// How much faster a side is assumed to be when it has not been timed.
const HOPE: f64 = 0.99;
/// The share of the time that must go to waiting for the link for it to count as the last to end.
const LEAST_WAIT: f64 = 0.02;

/// A time in seconds that follows its measurements.
#[derive(Clone, Copy)]
struct Estimate(f64);

impl Estimate {
    fn follow(&mut self, seconds: f64) {
        self.0 *= (seconds / self.0).clamp(LARGEST_RATIO.recip(), LARGEST_RATIO).powf(STEP);
        self.0 = self.0.max(1e-9);
    }
}

/// What one layer took, in seconds from the start of its copies.
pub(super) struct Timing {
    /// The experts that crossed the link, and the choices that the CPU served.
    pub copies: usize,
    pub pairs: usize,
    pub cpu_start: f64,
    pub cpu_end: f64,
    /// When both were done.
    pub end: f64,
}

pub(super) struct Split {
    /// The CPU's share, if the user fixes it.
    pub fixed: Option<f64>,
    copy: Estimate,
    pair: Estimate,
    /// The time that the host takes to set the GPU to work.
    cpu_start: Estimate,
    /// The layers in a row in which the link had work and ended first. Hope grows with them, since a copy too many costs
    /// little then.
    untimed: i32,
}

impl Split {
    /// It starts from equal shares.
    pub fn new() -> Self {
        Self { fixed: None, copy: Estimate(5e-4), pair: Estimate(5e-4), cpu_start: Estimate(1e-4), untimed: 0 }
    }

    /// How many of some experts, from the first on, the CPU takes. `pairs` has the number of rows that chose each.
    pub fn divide(&mut self, pairs: &[usize]) -> usize {
        if let Some(share) = self.fixed {
            return (share.clamp(0.0, 1.0) * pairs.len() as f64).round() as usize;
        }
        let seconds = |taken: &usize| {
            let cpu = self.cpu_start.0 + pairs[..*taken].iter().sum::<usize>() as f64 * self.pair.0;
            ((pairs.len() - taken) as f64 * self.copy.0).max(if *taken > 0 { cpu } else { 0.0 })
        };
        let taken = (0..=pairs.len()).min_by(|left, right| seconds(left).total_cmp(&seconds(right))).unwrap_or(0);
        if taken == 0 && !pairs.is_empty() {
            [&mut self.pair, &mut self.cpu_start].into_iter().for_each(|time| time.follow(HOPE * time.0));
        }
        taken
    }

    /// Learns from a layer in which the CPU had a share.
    pub fn observe(&mut self, &Timing { copies, pairs, cpu_start, cpu_end, end }: &Timing) {
        self.cpu_start.follow(cpu_start);
        self.pair.follow((cpu_end - cpu_start) / pairs as f64);
        let most = end / copies as f64;
        if copies == 0 {
            self.copy.follow(HOPE * self.copy.0);
        } else if end - cpu_end > LEAST_WAIT * end {
            self.untimed = 0;
            self.copy.follow(most);
        } else {
            self.untimed = self.untimed.saturating_add(1);
            self.copy.follow(most.min(self.copy.0) * HOPE.powi(self.untimed));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean time of a layer of 16 experts on a simulated machine, over the best that any split could do.
    fn slowdown(split: &mut Split, copy: f64, pair: f64) -> f64 {
        const START: f64 = 2e-4;
        let cpu_end = |taken: usize| if taken > 0 { START + taken as f64 * pair } else { 0.0 };
        let end = |taken: usize| cpu_end(taken).max((16 - taken) as f64 * copy);
        let mut layer = || {
            let pairs = split.divide(&[1; 16]);
            if pairs > 0 {
                let (cpu_end, end) = (cpu_end(pairs), end(pairs));
                split.observe(&Timing { copies: 16 - pairs, pairs, cpu_start: START, cpu_end, end });
            }
            end(pairs)
        };
        let times: Vec<f64> = (0..2000).map(|_| layer()).collect();
        times[1000..].iter().sum::<f64>() / 1000.0 / (0..=16).map(end).fold(f64::MAX, f64::min)
    }

    #[test]
    fn the_split_settles_near_the_best_and_follows_a_machine_that_changes() {
        let mut split = Split::new();
        for (copy, pair) in [(3.6e-4, 2.5e-4), (7e-4, 3e-3), (3.6e-4, 1e-2), (7e-4, 4e-4), (1e-2, 1e-4), (3e-4, 9e-4)] {
            let slowdown = slowdown(&mut split, copy, pair);
            assert!(slowdown < 1.06, "{slowdown} with {copy} s for a copy and {pair} s on the CPU");
        }
    }

    #[test]
    fn a_fixed_share_ignores_the_rates() {
        for (share, taken) in [(0.0, 0), (0.3, 5), (1.0, 16)] {
            assert_eq!(Split { fixed: Some(share), ..Split::new() }.divide(&[1; 16]), taken);
        }
    }
}
