//! The decoder against independent oracles, and against itself wherever its weights are placed.

mod config;
mod cuda;
mod golden;
mod gpu;
mod link;
mod plan;
mod released;
mod rig;
mod sequences;
mod sparse;
mod streaming;
mod weights;
