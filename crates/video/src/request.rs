//! What a user asks for.

use std::path::Path;

use dipper_media::{Footage, Picture, Sound};

use crate::geometry::{self, FRAME_RATE, Geometry, REFERENCE_SHORT_EDGE};
use crate::{Result, Savers};

/// What a clip is made from. References need a transformer of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// The prompt alone.
    Text,
    /// The prompt, and a first frame, a last frame or both.
    Keyframes,
    /// The prompt, and pictures, videos and sounds that it refers to.
    References,
}

impl Task {
    /// MiniMax's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Text => "t2va",
            Self::Keyframes => "fl2va",
            Self::References => "ref2va",
        }
    }
}

/// Something that the prompt refers to as `<Picture 1>`, `<Video 1>` or `<Audio 1>`.
#[derive(Clone, Debug)]
pub enum Reference {
    /// A picture of any size.
    Image(Picture),
    /// Frames at 24 a second and on their canvas, as [`Reference::read_video`] gives them, with or without sound.
    Video(Footage),
    /// A sound at any rate.
    Audio(Sound),
}

impl Reference {
    /// Reads as much of a video as a clip of `frames` frames uses, scaled to a canvas with this short edge.
    pub fn read_video(path: &Path, geometry: &Geometry, frames: usize, short_edge: usize) -> Result<Self> {
        let size = |width, height| Ok(geometry.canvas(geometry::aspect([width as f64, height as f64])?, short_edge));
        Ok(Self::Video(Footage::read(path, FRAME_RATE as u32, geometry.frames_at_least(frames), size)?))
    }

    /// Reads as much of a sound as a clip of `frames` frames uses.
    pub fn read_audio(path: &Path, geometry: &Geometry, frames: usize) -> Result<Self> {
        // A frame to spare, so that the job's exact cut decides.
        Ok(Self::Audio(Sound::read(path, (geometry.frames_at_least(frames) + 1) as f64 / FRAME_RATE as f64)?))
    }
}

/// One clip's inputs and settings.
#[derive(Clone, Debug)]
pub struct Request {
    /// What the clip shows.
    pub prompt: String,
    /// Rounded to what the model can make. A missing edge follows from `aspect`.
    pub width: Option<usize>,
    /// The same.
    pub height: Option<usize>,
    /// Width over height. Without it, that of the first keyframe, or else 16:9.
    pub aspect: Option<f64>,
    /// Rounded up to what the model can make.
    pub frames: usize,
    /// The sampler's steps, each an evaluation of the transformer unless a saver reuses one.
    pub steps: usize,
    /// How far the pictures' steps are bent towards noise. Without it, the checkpoint's shift.
    pub video_shift: Option<f64>,
    /// The same for the sound's.
    pub audio_shift: Option<f64>,
    /// What is traded for time.
    pub savers: Savers,
    /// The seed of the noise.
    pub seed: u64,
    /// The picture that the clip starts with.
    pub first_frame: Option<Picture>,
    /// The picture that it ends with.
    pub last_frame: Option<Picture>,
    /// In the order in which they are numbered.
    pub references: Vec<Reference>,
    /// What a reference picture's short edge is scaled to.
    pub reference_image_short_edge: usize,
}

impl Request {
    /// The steps unless the user says otherwise.
    pub const STEPS: usize = 20;
    /// The length unless the user says otherwise: five seconds, rounded up.
    pub const FRAMES: usize = 124;
    /// The seed unless the user says otherwise, as on MiniMax's server.
    pub const SEED: u64 = 42;

    /// A clip from a prompt alone, with the usual settings.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self {
            prompt: prompt.into(),
            width: None,
            height: None,
            aspect: None,
            frames: Self::FRAMES,
            steps: Self::STEPS,
            video_shift: None,
            audio_shift: None,
            savers: Savers::default(),
            seed: Self::SEED,
            first_frame: None,
            last_frame: None,
            references: Vec::new(),
            reference_image_short_edge: REFERENCE_SHORT_EDGE,
        }
    }

    /// The task that its inputs make it.
    pub fn task(&self) -> Task {
        match (self.references.is_empty(), self.first_frame.is_some() || self.last_frame.is_some()) {
            (false, _) => Task::References,
            (true, true) => Task::Keyframes,
            (true, false) => Task::Text,
        }
    }
}
