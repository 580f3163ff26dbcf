//! Keyframes and references, and the latents in which the transformer sees them.

use dipper_media::{Picture, Sound};
use dipper_vae::{VideoLatent, VideoVae};
use half::f16;

use crate::geometry::Geometry;
use crate::packing::Extent;
use crate::schedule::CONDITION_TIMESTEP;

/// Where a condition lies in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// On the clip's first frame.
    First,
    /// On its last.
    Last,
    /// Before it, for one unit of time.
    Image,
    /// Before it, for as long as the video or the sound lasts.
    Timeline,
}

/// A keyframe or a reference, at the size and rate at which it is encoded.
pub(crate) struct Condition {
    pub role: Role,
    /// One for a picture, and none for a sound.
    pub frames: Vec<Picture>,
    pub sound: Option<Sound>,
}

impl Condition {
    /// `[frames, height, width]`, unless it is a sound.
    pub fn clip(&self) -> Option<[usize; 3]> {
        self.frames.first().map(|first| [self.frames.len(), first.height, first.width])
    }

    pub fn extent(&self, geometry: &Geometry) -> Extent {
        let audio_latents = self.sound.as_ref().map_or(0, |sound| sound.channels[0].len().div_ceil(geometry.hop));
        Extent { role: self.role, clip: self.clip(), audio_latents }
    }
}

/// Draws a latent from the encoder's means and log-variances, and normalises it.
pub(crate) fn sample(vae: &VideoVae, moments: &VideoLatent, noise: &[f32]) -> VideoLatent {
    let [channels, frames, height, width] = moments.shape;
    let (means, log_variances) = moments.values.split_at(moments.values.len() / 2);
    let value = |(index, ((mean, log_variance), noise)): (usize, ((&f32, &f32), &f32))| {
        // The model was trained on latents that were stored in 16 bits.
        let drawn = f16::from_f32(mean + (log_variance.clamp(-30.0, 20.0) / 2.0).exp() * noise).to_f32();
        let channel = index / (frames * height * width);
        (drawn - vae.latents_mean[channel]) / vae.latents_std[channel]
    };
    let values = means.iter().zip(log_variances).zip(noise).enumerate().map(value).collect();
    VideoLatent { shape: [channels / 2, frames, height, width], values }
}

/// Mixes in the little noise that the transformer expects of a visual condition.
pub(crate) fn augment(latent: &mut VideoLatent, noise: &[f32]) {
    for (value, noise) in latent.values.iter_mut().zip(noise) {
        *value = CONDITION_TIMESTEP * *value + (1.0 - CONDITION_TIMESTEP) * noise;
    }
}
