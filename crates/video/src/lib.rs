//! MiniMax H3: a prompt, and perhaps keyframes or references, become a clip with stereo sound.
//!
//! A [`Model`] turns a [`Request`] into a [`Job`]. A [`Runner`] plans all the job's phases before it starts, and then
//! runs them one after another: [`denoise`] gives [`Latents`], and [`decode`] turns those into sound and frames.
//!
//! This crate is internal to Dipper and promises no stable interface.

pub mod adapter;
mod conditions;
mod error;
pub mod files;
pub mod geometry;
mod job;
mod latents;
mod model;
mod noise;
pub mod packing;
mod phases;
mod pipeline;
mod request;
mod runner;
mod sampler;
mod savers;
pub mod schedule;
pub mod transformer;

pub use error::{Error, Result};
pub use job::Job;
pub use latents::Latents;
pub use model::Model;
pub use noise::{Generator, Noise};
pub use phases::{Kind, Phase};
pub use pipeline::{Destination, decode, denoise};
pub use request::{Reference, Request, Task};
pub use runner::{Itinerary, Planned, Report, Runner};
pub use sampler::{Progress, Step};
pub use savers::{Preset, Savers, Savings};
