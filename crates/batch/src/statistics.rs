//! What the scheduler is doing, and has done.

/// The state of a [`Scheduler`](crate::Scheduler) after its latest turn. Counts run from its start.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Statistics {
    /// The device that does the most, as `--device` takes it.
    pub device: &'static str,
    /// The precision, as `--precision` takes it.
    pub precision: &'static str,
    /// The most positions of one job.
    pub context: usize,
    /// The most jobs that run at once.
    pub slots: usize,
    /// The jobs that run.
    pub running: usize,
    /// The jobs that wait.
    pub waiting: usize,
    /// The positions that running jobs have room for.
    pub positions: usize,
    /// The most that they may have together.
    pub planned_positions: usize,
    /// The bytes of the snapshots in RAM.
    pub snapshot_bytes: u64,
    /// The most that those may take.
    pub planned_snapshot_bytes: u64,
    /// The bytes of the snapshots on disk.
    pub snapshot_disk_bytes: u64,
    /// What the process holds in RAM.
    pub resident_bytes: u64,
    /// What the plan allows it.
    pub planned_bytes: u64,
    /// What the GPU holds.
    pub gpu_bytes: u64,
    /// What the plan allows in the GPU's own memory.
    pub planned_gpu_bytes: u64,
    /// The passes through the model.
    pub steps: u64,
    /// The prompt tokens that were restored.
    pub cached_tokens: u64,
    /// The prompt tokens that were computed.
    pub computed_tokens: u64,
    /// The tokens that were generated.
    pub generated_tokens: u64,
    /// The experts that were asked for, where experts stream.
    pub expert_requests: u64,
    /// Those that a cache had.
    pub expert_hits: u64,
    /// The bytes of weights that streaming has read.
    pub disk_bytes: u64,
    /// The time for which the drives were busy with that.
    pub disk_busy_seconds: f64,
}
