//! What the server asks of whatever makes the clips.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::error::ApiError;

/// A video model. One order is checked at a time, and one is made at a time, but the two may overlap.
pub trait ClipMaker: Send + Sync {
    /// Says what an order comes to, or why it cannot be made. It reads no weights.
    fn check(&self, order: &Order) -> Result<Outline, Refusal>;

    /// Writes the MP4, which must appear at `path` only when it is whole.
    fn make(&self, order: &Order, path: &Path, watch: &Arc<Watch>) -> Result<(), String>;

    /// What the whole process takes, with any text model.
    fn usage(&self) -> Usage;
}

/// A request for a clip, in no API's words. What is absent is the model's to choose.
#[derive(Debug, Default)]
pub struct Order {
    /// What is seen and heard.
    pub prompt: String,
    /// Width and height. It comes with neither of the next two.
    pub size: Option<Given<[usize; 2]>>,
    /// The smaller of the two.
    pub short_edge: Option<Given<usize>>,
    /// Width to height.
    pub aspect: Option<Given<[f64; 2]>>,
    /// The length.
    pub seconds: Option<Given<f64>>,
    /// As `--steps` counts them.
    pub steps: Option<Given<usize>>,
    /// How far the pictures' steps are bent towards noise.
    pub video_shift: Option<Given<f64>>,
    /// The same for the sound's.
    pub audio_shift: Option<Given<f64>>,
    /// The name of a bundle of step savers.
    pub preset: Option<Given<String>>,
    /// The seed of the noise.
    pub seed: Option<u64>,
    /// Files from a stranger, in their order. No keyframe comes twice.
    pub inputs: Vec<Given<(Role, PathBuf)>>,
}

/// What a file is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The picture that the clip starts with.
    FirstFrame,
    /// The one that it ends with.
    LastFrame,
    /// A picture that the prompt refers to.
    Picture,
    /// A video that it refers to, with its sound.
    Video,
    /// A sound that it refers to.
    Sound,
}

/// A value, with the name under which the client sent it.
#[derive(Debug)]
pub struct Given<T> {
    /// The name.
    pub parameter: String,
    /// The value.
    pub value: T,
}

impl<T> Given<T> {
    /// `problem` continues a sentence that starts with the parameter's name.
    pub fn refuse(&self, problem: impl ToString) -> Refusal {
        Refusal(ApiError::parameter(&self.parameter, problem))
    }
}

/// Why an order cannot be made.
#[derive(Debug)]
pub struct Refusal(pub(super) ApiError);

impl Refusal {
    /// Where no one parameter is at fault.
    pub fn whole(reason: impl ToString) -> Self {
        Self(ApiError::invalid(reason))
    }
}

impl From<Refusal> for String {
    fn from(refusal: Refusal) -> Self {
        refusal.0.message
    }
}

/// The clip that an order comes to. It is part of the stored record.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Outline {
    /// MiniMax's name for what it is made from.
    pub task: String,
    /// Width and height.
    pub size: [usize; 2],
    /// The length.
    pub seconds: f64,
    /// As `--steps` counts them.
    pub steps: usize,
    /// The seed of the noise.
    pub seed: u64,
    /// The bundle of step savers.
    pub preset: Option<String>,
    /// How the order was rounded, and what may spoil the clip.
    pub notes: Vec<String>,
}

/// What the server and the maker tell each other while a clip is made.
#[derive(Default)]
pub struct Watch {
    /// Once this is set, the maker should give up.
    pub stop: AtomicBool,
    progress: Mutex<Option<(&'static str, f64)>>,
}

impl Watch {
    /// Tells what is being done, and which share of all the work is finished.
    pub fn report(&self, phase: &'static str, share: f64) {
        *self.progress.lock().unwrap_or_else(PoisonError::into_inner) = Some((phase, share));
    }

    pub(super) fn progress(&self) -> Option<(&'static str, f64)> {
        *self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a process takes of the machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// What it holds in RAM.
    pub resident_bytes: u64,
    /// The most that it may hold.
    pub planned_bytes: u64,
    /// The weights that it has read since its start.
    pub disk_bytes: u64,
}
