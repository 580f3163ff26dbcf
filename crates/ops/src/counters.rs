//! What a back end counts for `--profile`.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::Operation;

/// A back end's work since the counters were last taken.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Counters {
    /// Batches of work handed to the driver.
    pub submissions: u64,
    /// Times that the host waited for the device.
    pub waits: u64,
    /// Kernels started.
    pub launches: u64,
    /// Buffers made.
    pub allocations: u64,
    /// Bytes copied from the host.
    pub bytes_to_device: u64,
    /// Bytes copied to the host.
    pub bytes_from_device: u64,
    /// Bytes of the buffers and weights held now.
    pub bytes_held: u64,
    /// The most bytes ever held.
    pub peak_bytes_held: u64,
    /// Seconds for which the device was working. Measured only under [`Options::profile`](crate::Options::profile).
    pub busy_seconds: f64,
    /// The work by operation.
    pub operations: BTreeMap<&'static str, OperationTime>,
}

/// The work of one kind of operation.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct OperationTime {
    /// How often it ran.
    pub calls: u64,
    /// The bytes of weights that those calls had to read.
    pub weight_bytes: u64,
    /// Its time on the device. Measured only under [`Options::profile`](crate::Options::profile).
    pub seconds: f64,
}

impl Counters {
    /// Counts one call.
    pub fn count(&mut self, operation: &Operation) {
        let entry = self.operations.entry(operation.name()).or_default();
        entry.calls += 1;
        entry.weight_bytes += operation.weight_bytes() as u64;
    }

    /// Adds the measured time of a call.
    pub fn add_time(&mut self, name: &'static str, seconds: f64) {
        self.operations.entry(name).or_default().seconds += seconds;
        self.busy_seconds += seconds;
    }

    /// Counts a new buffer or stack.
    pub fn hold(&mut self, bytes: usize) {
        self.allocations += 1;
        self.bytes_held += bytes as u64;
        self.peak_bytes_held = self.peak_bytes_held.max(self.bytes_held);
    }

    /// Counts a freed buffer or stack.
    pub fn release(&mut self, bytes: usize) {
        self.bytes_held -= bytes as u64;
    }

    /// Returns the counts and starts anew. What is held stays counted.
    pub fn take(&mut self) -> Self {
        let fresh = Self { bytes_held: self.bytes_held, peak_bytes_held: self.peak_bytes_held, ..Self::default() };
        std::mem::replace(self, fresh)
    }
}
