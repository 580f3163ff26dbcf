//! Weights for work that runs in phases: a list of units on one back end, entered in increasing order, once or many
//! times over.
//!
//! A [`BlockPlan`] says which units stay on the device, which in RAM and which on disk. A [`Ring`] loads them, brings
//! the others to the device ahead of their turn, and frees all of it for the next phase. Vectors and computed matrices
//! are small, and always stay on the device.

mod load;
mod plan;
mod ring;
mod slots;

pub use plan::{BlockPlan, Needs};
pub use ring::{Copies, Ring, Traffic};

/// The read buffers, and the places on a card for units of one shape: one is in use while the other fills.
const DOUBLE: usize = 2;
