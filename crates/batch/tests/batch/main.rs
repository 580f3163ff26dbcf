//! The scheduler on the fixtures, against the model run alone.

mod devices;
mod disk;
mod failures;
mod mixes;
mod reuse;
mod rig;
mod sharing;
mod stand_in;
mod thread;
