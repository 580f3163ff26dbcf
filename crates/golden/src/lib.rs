//! What the tests of the video crates share: the two suites of expected values, and a rig that runs a phase.
//!
//! This crate serves only Dipper's tests, so it panics where others return errors.

mod bundle;
mod manifest;
mod rig;
mod suite;

pub use bundle::{Bundle, Stored};
pub use manifest::{manifest, released, unpack};
pub use rig::{Hardware, Rig, Trace};
pub use suite::{Suite, Tensors, assert_close, relative_error};
