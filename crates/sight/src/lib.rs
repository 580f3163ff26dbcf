//! Kimi K3's eyes: a [`Lens`] makes an [`Image`] of a file, and the [`Tower`] makes of that the rows that enter the
//! decoder in place of embeddings.
//!
//! This crate is internal to Dipper and promises no stable interface.

mod config;
mod image;
mod lens;
mod look;
mod tower;

pub use dipper_network::{Error, Result};
pub use image::{Image, Patches};
pub use lens::Lens;
pub use tower::Tower;
