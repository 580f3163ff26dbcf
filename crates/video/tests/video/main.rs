//! The transformer, the sampler and whole runs, against diffusers and against each other.

mod adapters;
mod clips;
mod eight_bits;
mod faults;
mod memory;
mod released;
mod rig;
mod savers;
mod single_files;
mod stages;
