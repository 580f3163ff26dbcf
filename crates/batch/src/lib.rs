//! Many jobs on one model: they share each step, and no prompt is read twice.
//!
//! A [`Batch`] is the generating loop, and a [`Scheduler`] runs one on a thread of its own. How many jobs run at once,
//! the positions that they share and the memory for snapshots all come from the model's plan.
//!
//! This crate is internal to Dipper and promises no stable interface.

mod batch;
mod engine;
mod error;
mod job;
mod prompt;
mod scheduler;
mod snapshots;
mod statistics;
mod task;

pub use batch::Batch;
pub use engine::{DiskOptions, Engine, Options, Recovery};
pub use error::Error;
pub use job::{Ending, Event, Job, Listener, Outcome, Progress, Reuse};
pub use prompt::Prompt;
pub use scheduler::Scheduler;
pub use statistics::Statistics;
pub use task::Ticket;
