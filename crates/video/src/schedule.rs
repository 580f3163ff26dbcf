//! The noise level of each step. Pictures and sound each have a schedule of their own.

use std::ops::RangeInclusive;

/// The shifts that a checkpoint or a user may ask for. A shift of 1 leaves the steps even.
pub const SHIFTS: RangeInclusive<f64> = 0.01..=1000.0;
/// The most steps that may be asked for. MiniMax's server takes 49.
pub const MOST_STEPS: usize = 200;
/// How clean a keyframe or a visual reference is, where 1 is clean.
pub const CONDITION_TIMESTEP: f32 = 0.999;

/// Which of a block's three sets of modulations a row takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// Pictures, and the prompt's tokens that stand for pictures.
    Video,
    /// The prompt's other tokens.
    Text,
    /// Sound.
    Audio,
}

impl Tag {
    /// All, in the order of the weights.
    pub const ALL: [Self; 3] = [Self::Video, Self::Text, Self::Audio];
}

/// What decides a row's modulation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    /// From 0, which is noise, to 1.
    pub timestep: f32,
    /// The kind of row.
    pub tag: Tag,
}

/// The rows that share an [`Entry`] in every step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// The prompt's words.
    Text,
    /// The clip's pictures, and the prompt's.
    Video,
    /// Keyframes, and reference pictures and videos.
    Condition,
    /// Reference sounds.
    ReferenceAudio,
    /// The clip's sound.
    Audio,
}

impl Class {
    /// Their number.
    pub const COUNT: usize = 5;
}

/// The noise levels before each step and after the last, from 1 down to 0.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// Those of the pictures.
    pub video: Vec<f32>,
    /// Those of the sound.
    pub audio: Vec<f32>,
    /// The shifts that made the two.
    pub shifts: [f64; 2],
}

impl Schedule {
    /// Even steps, bent towards noise by the pictures' and the sound's shift.
    pub fn new(steps: usize, shifts: [f64; 2]) -> Self {
        let [video, audio] = shifts.map(|shift| {
            let even = (0..=steps).map(|step| 1.0 - step as f64 / steps as f64);
            even.map(|level| (shift * level / (1.0 + (shift - 1.0) * level)) as f32).collect()
        });
        Self { video, audio, shifts }
    }

    /// The number of steps.
    pub fn steps(&self) -> usize {
        self.video.len() - 1
    }

    /// A step's entry for each [`Class`].
    pub fn entries(&self, step: usize) -> [Entry; Class::COUNT] {
        let (video, audio) = (1.0 - self.video[step], 1.0 - self.audio[step]);
        let condition = video.max(CONDITION_TIMESTEP);
        [(video, Tag::Text), (video, Tag::Video), (condition, Tag::Video), (1.0, Tag::Audio), (audio, Tag::Audio)]
            .map(|(timestep, tag)| Entry { timestep, tag })
    }

    /// The entries of all steps, each once.
    pub fn distinct_entries(&self) -> Vec<Entry> {
        let mut distinct = Vec::new();
        for entry in (0..self.steps()).flat_map(|step| self.entries(step)) {
            if !distinct.contains(&entry) {
                distinct.push(entry);
            }
        }
        distinct
    }
}
