//! Where weights live and how they move: the memory plan, loading, the quantised cache and the expert cache.
//!
//! A model says what it needs as [`Unit`]s. A [`Library`] finds those weights, a [`Plan`] places them, and a
//! [`Residence`] holds them and brings each to the device when its turn comes. Work that runs in phases on one
//! device has the simpler [`blocks`] instead of those two.
//!
//! This crate is internal to Dipper and promises no stable interface.

pub mod blocks;
mod devices;
mod error;
pub mod experts;
mod feed;
mod held;
mod library;
pub mod plan;
mod pool;
mod precision;
mod reader;
pub mod recipe;
mod reporter;
mod residence;
mod source;
pub mod stored;
pub mod system;
mod trunk;
mod unit;

pub use devices::{Devices, Side};
pub use error::{Error, Result};
pub use held::Held;
pub use library::Library;
pub use plan::Plan;
pub use pool::Pool;
pub use precision::Precision;
pub use reporter::{Reporter, Silent};
pub use residence::{LoadOptions, Residence, Traffic};
pub use source::Source;
pub use unit::{Demand, Derivation, Rounding, StackId, StackSpec, StateShape, Unit, VectorId, VectorSpec};
