//! The rate of a drive, measured over the time that it has a read in flight.

use std::time::Instant;

use crate::BLOCK;

/// What each finished read leaves of the recent totals, which therefore cover about the last 50.
const KEPT: f64 = 0.98;

pub(crate) struct Meter {
    pub bytes: u64,
    pub in_flight: usize,
    /// The last start or finish.
    updated: Instant,
    seconds: f64,
    recent_bytes: f64,
    recent_seconds: f64,
}

impl Meter {
    pub fn new(now: Instant) -> Self {
        Self { bytes: 0, in_flight: 0, updated: now, seconds: 0.0, recent_bytes: 0.0, recent_seconds: 0.0 }
    }

    pub fn start(&mut self, now: Instant) {
        self.advance(now);
        self.in_flight += 1;
    }

    pub fn finish(&mut self, now: Instant, bytes: usize) {
        self.advance(now);
        self.in_flight -= 1;
        self.bytes += bytes as u64;
        self.recent_bytes = (self.recent_bytes + bytes as f64) * KEPT;
        self.recent_seconds *= KEPT;
    }

    /// The time with any read in flight.
    pub fn busy_seconds(&self, now: Instant) -> f64 {
        self.seconds + if self.in_flight > 0 { self.quiet_seconds(now) } else { 0.0 }
    }

    /// The time since a read last started or finished.
    pub fn quiet_seconds(&self, now: Instant) -> f64 {
        now.saturating_duration_since(self.updated).as_secs_f64()
    }

    /// What a block has cost lately, once anything has been read.
    pub fn block_seconds(&self) -> Option<f64> {
        (self.recent_bytes > 0.0).then(|| self.recent_seconds / self.recent_bytes * BLOCK as f64)
    }

    fn advance(&mut self, now: Instant) {
        let total = self.busy_seconds(now);
        self.recent_seconds += total - self.seconds;
        self.seconds = total;
        self.updated = now;
    }
}
