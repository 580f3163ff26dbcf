//! The audio autoencoder: the encoder of DAC (Kumar and others, 2023) with one attention layer on top, and the decoder
//! of BigVGAN (Lee and others, 2023).
//!
//! It is mono, so left and right take a pass each. Its weights stay F32, since BF16 is reported to be audible.
//!
//! Shape letters: `A` latents of a sound.

mod config;
mod decoder;
mod encoder;
mod layers;

pub use decoder::AudioDecoder;
pub use encoder::AudioEncoder;

use dipper_network::{Folder, Result};

use config::AudioConfig;

/// A stereo sound in the autoencoder's space, normalised.
#[derive(Clone, Debug, PartialEq)]
pub struct AudioLatent {
    /// `[2, channels, A]`: left, then right.
    pub shape: [usize; 3],
    /// The values, in that order.
    pub values: Vec<f32>,
}

/// The audio autoencoder, without its weights.
pub struct AudioVae {
    /// From sound to a latent.
    pub encoder: AudioEncoder,
    /// From a latent to sound.
    pub decoder: AudioDecoder,
    /// A latent's channels.
    pub channels: usize,
    /// The samples in a second.
    pub rate: u32,
    /// The samples for each latent.
    pub hop: usize,
}

impl AudioVae {
    /// Reads its configs.
    pub fn new(folder: &Folder) -> Result<Self> {
        let config = AudioConfig::read(folder)?;
        Ok(Self {
            encoder: AudioEncoder::new(&config, folder.layout),
            decoder: AudioDecoder::new(&config, folder.layout),
            channels: config.channels,
            rate: config.rate,
            hop: config.hop,
        })
    }
}
