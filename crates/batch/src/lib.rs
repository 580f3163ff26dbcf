//! Many jobs on one model: they share each step, and no prompt is read twice.
//!
//! This crate is internal to Dipper and promises no stable interface.

mod error;
mod job;
mod statistics;

pub use error::Error;
pub use job::{Ending, Event, Job, Listener, Outcome, Progress, Reuse};
pub use statistics::Statistics;
