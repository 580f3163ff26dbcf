//! The video autoencoder: a causal convolutional encoder and a transformer decoder, which both work on overlapping
//! tiles of short clips.
//!
//! Shape letters: `F` frames of `H × W` pixels, `T` latent frames of `h × w` cells.

mod config;
mod decoder;
mod encoder;
mod frames;
mod sketch;
mod tiles;

pub use decoder::VideoDecoder;
pub use encoder::VideoEncoder;
pub use sketch::sketch;

use dipper_network::{Component, Folder, Result};

use config::VideoConfig;

/// The networks see `(colour − mean) / deviation` for colours from 0 to 1, with ImageNet's statistics.
const COLOUR_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const COLOUR_DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

/// A picture or a video in the autoencoder's space.
#[derive(Clone, Debug, PartialEq)]
pub struct VideoLatent {
    /// `[channels, T, h, w]`
    pub shape: [usize; 4],
    /// The values, in that order.
    pub values: Vec<f32>,
}

/// How frames and pixels correspond to a latent's.
///
/// A video is a number of clips and a tail, which is the start of one more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VideoGeometry {
    /// A latent's channels.
    pub channels: usize,
    /// The pixels along the edge of a latent cell.
    pub pixels: usize,
    /// The frames of a clip.
    pub clip_frames: usize,
    /// Its latent frames.
    pub clip_latents: usize,
    /// The frames of the tail.
    pub tail_frames: usize,
    /// Its latent frames.
    pub tail_latents: usize,
    /// The frames that a latent frame stands for, unless it is the first of its clip.
    pub frames_per_latent: usize,
}

impl VideoGeometry {
    /// The latent frames that encoding gives.
    pub fn latent_frames(&self, frames: usize) -> usize {
        if frames <= 1 { frames } else { (frames - 1) / self.clip_frames * self.clip_latents + self.tail_latents }
    }

    /// The frames that so many latent frames stand for.
    pub fn frames(&self, latent_frames: usize) -> usize {
        if latent_frames <= 1 { latent_frames } else { self.clips(latent_frames) * self.clip_frames + self.tail_frames }
    }

    /// The whole clips before the tail.
    fn clips(&self, latent_frames: usize) -> usize {
        latent_frames.saturating_sub(self.tail_latents) / self.clip_latents
    }
}

/// The video autoencoder, without its weights.
pub struct VideoVae {
    /// From pictures to moments.
    pub encoder: VideoEncoder,
    /// From a normalised latent to pictures.
    pub decoder: VideoDecoder,
    /// How their sizes correspond.
    pub geometry: VideoGeometry,
    /// What normalising takes from each channel.
    pub latents_mean: Vec<f32>,
    /// What it then divides by.
    pub latents_std: Vec<f32>,
}

impl VideoVae {
    /// Reads its configs.
    pub fn new(folder: &Folder) -> Result<Self> {
        let (config, layout) = (VideoConfig::read(folder)?, folder.layout_of(Component::VideoVae));
        Ok(Self {
            encoder: VideoEncoder::new(&config, layout),
            decoder: VideoDecoder::new(&config, layout),
            geometry: config.geometry,
            latents_mean: config.statistics.mean,
            latents_std: config.statistics.deviation,
        })
    }
}
