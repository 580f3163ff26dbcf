//! The transformer, the sampler and whole runs, against diffusers and against each other.

mod clips;
mod faults;
mod memory;
mod released;
mod rig;
mod stages;
