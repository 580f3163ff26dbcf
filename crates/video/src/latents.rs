//! A clip as the sampler holds it, and its file.

use std::path::Path;

use dipper_vae::{AudioLatent, VideoLatent};

use crate::files::tensors::{self, Notes, TensorReader};
use crate::geometry::{Geometry, LONGEST_EDGE, MOST_FRAMES};
use crate::{Error, Result};

/// Pictures and sound in the autoencoders' normalised space.
#[derive(Clone, Debug, PartialEq)]
pub struct Latents {
    /// `[channels, T, h, w]`
    pub video: VideoLatent,
    /// `[2, channels, A]`
    pub audio: AudioLatent,
}

impl Latents {
    /// Writes `video` `[1, channels, T, h, w]` and `audio` to a safetensors file, with `notes` as its metadata.
    pub fn write(&self, path: &Path, notes: &Notes) -> Result<()> {
        self.write_with(path, &[], notes)
    }

    /// The same with some named vectors besides.
    pub(crate) fn write_with(&self, path: &Path, vectors: &[(&str, &[f32])], notes: &Notes) -> Result<()> {
        let video_shape = [&[1], &self.video.shape[..]].concat();
        let lengths: Vec<_> = vectors.iter().map(|(_, values)| [values.len()]).collect();
        let mut all: Vec<(&str, &[usize], &[f32])> =
            vec![("video", &video_shape, &self.video.values), ("audio", &self.audio.shape, &self.audio.values)];
        all.extend(vectors.iter().zip(&lengths).map(|((name, values), length)| (*name, &length[..], *values)));
        tensors::write(path, &all, notes)
    }

    /// Reads such a file, of any size and length that the model can decode.
    pub fn read(path: &Path, geometry: &Geometry) -> Result<(Self, Notes)> {
        let mut file = TensorReader::open(path)?;
        let found = file.shape("video")?;
        let (video, longest) = (geometry.video, geometry.frames_at_least(MOST_FRAMES));
        let is_edge = |cells: usize| (1..=LONGEST_EDGE / video.pixels).contains(&cells);
        let clip = match found[..] {
            [1, _, length, height, width] if is_edge(height) && is_edge(width) => {
                let lengths = (1..=longest).map(|frames| geometry.frames_at_least(frames));
                let mut fitting = lengths.filter(|frames| video.latent_frames(*frames) == length);
                fitting.next().map(|frames| [frames, height * video.pixels, width * video.pixels])
            }
            _ => None,
        };
        let clip = clip.ok_or_else(|| {
            let (channels, step, rest) = (video.channels, video.clip_latents, video.tail_latents);
            let expected = format!("[1, {channels}, {step}n + {rest}, height, width], as --save-latents writes it");
            Error::file(path, format!("`video` is {found:?}, and should be {expected}"))
        })?;
        let latents = Self::read_shaped(&mut file, geometry.video_shape(clip), geometry.audio_shape(clip[0]))?;
        Ok((latents, file.notes()))
    }

    pub(crate) fn read_shaped(file: &mut TensorReader, video: [usize; 4], audio: [usize; 3]) -> Result<Self> {
        Ok(Self {
            video: VideoLatent { shape: video, values: file.read("video", &[&[1], &video[..]].concat())? },
            audio: AudioLatent { shape: audio, values: file.read("audio", &audio)? },
        })
    }

    /// The width and height of the clip.
    pub fn size(&self, geometry: &Geometry) -> [usize; 2] {
        [3, 2].map(|axis| self.video.shape[axis] * geometry.video.pixels)
    }

    /// Its frames.
    pub fn frames(&self, geometry: &Geometry) -> usize {
        geometry.video.frames(self.video.shape[1])
    }
}
