//! H3's two autoencoders, which turn pictures and sound into latents and back.
//!
//! Each encoder and each decoder is one phase: `part` lists its weights, `needs` its memory and `work` its
//! multiply-adds, and `run` runs it on a [`Stage`](dipper_network::Stage). Its input is the caller's, and is not
//! counted among its needs.
//!
//! This crate is internal to Dipper and promises no stable interface.

mod audio;
mod config;
mod signal;
mod video;

pub use audio::{AudioDecoder, AudioEncoder, AudioLatent, AudioVae};
pub use config::{Files, files};
pub use video::{VideoDecoder, VideoEncoder, VideoGeometry, VideoLatent, VideoVae, sketch};
