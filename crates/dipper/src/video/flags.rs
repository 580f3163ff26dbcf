//! The flags that describe a clip, and the part of H3 that it needs.

use clap::{Args, ValueEnum};
use dipper_network::Layout;
use dipper_video::geometry::{FRAME_RATE, LONGEST_EDGE, MOST_FRAMES};
use dipper_video::schedule::{MOST_STEPS, SHIFTS};
use dipper_video::{Request, Task};

use crate::settings::count_up_to;

#[derive(Args, Clone, Debug, Default, PartialEq)]
#[group(id = "clip")]
pub struct ClipFlags {
    /// Pixels across, rounded to a multiple of 32 [default: by the shape, with a short edge of 768]
    #[arg(long, value_name = "W", value_parser = count_up_to(LONGEST_EDGE))]
    pub width: Option<usize>,
    /// Pixels down, rounded likewise
    #[arg(long, value_name = "H", value_parser = count_up_to(LONGEST_EDGE))]
    pub height: Option<usize>,
    /// The shape, such as 9:16, unless both edges are given [default: the keyframe's, or 16:9]
    #[arg(long, value_name = "W:H", value_parser = aspect)]
    pub aspect: Option<f64>,
    /// The length, at 24 frames a second, rounded up to 22, 39, 56 and so on
    #[arg(long, value_name = "N", value_parser = count_up_to(MOST_FRAMES))]
    pub frames: Option<usize>,
    /// The length in seconds, rounded likewise [default: 5]
    #[arg(long, value_name = "S", value_parser = seconds, conflicts_with = "frames")]
    pub seconds: Option<f64>,
    /// Steps, each an evaluation of the transformer unless a saver reuses one [default: 20]
    #[arg(long, value_name = "N", value_parser = count_up_to(MOST_STEPS))]
    pub steps: Option<usize>,
    /// How far the pictures' steps are bent towards noise. Turbo adapters name theirs [default: the model's, 12]
    #[arg(long, value_name = "S", value_parser = shift)]
    pub video_shift: Option<f64>,
    /// The same for the sound's steps [default: the model's, 3]
    #[arg(long, value_name = "S", value_parser = shift)]
    pub audio_shift: Option<f64>,
}

impl ClipFlags {
    /// A request for this clip.
    pub fn request(&self, prompt: String) -> Request {
        let timed = self.seconds.map(|seconds| ((seconds * FRAME_RATE as f64).round_ties_even() as usize).max(1));
        let (frames, steps) = (self.frames.or(timed).unwrap_or(Request::FRAMES), self.steps.unwrap_or(Request::STEPS));
        let Self { width, height, aspect, video_shift, audio_shift, .. } = *self;
        Request { width, height, aspect, frames, steps, video_shift, audio_shift, ..Request::new(prompt) }
    }
}

fn aspect(text: &str) -> Result<f64, String> {
    let edges = text
        .split_once([':', 'x', 'X', '/'])
        .map(|(width, height)| [width, height].map(|edge| edge.trim().parse().ok()));
    match edges {
        Some([Some(width), Some(height)]) if height > 0.0 => dipper_video::geometry::aspect([width, height]),
        _ => Err("expected two numbers, such as 16:9".into()),
    }
}

fn seconds(text: &str) -> Result<f64, String> {
    let most = (MOST_FRAMES / FRAME_RATE) as f64;
    let seconds = text.trim().parse().ok().filter(|seconds| *seconds > 0.0 && *seconds <= most);
    seconds.ok_or_else(|| format!("expected a number above 0, and at most {most}"))
}

pub fn shift(text: &str) -> Result<f64, String> {
    let shift = text.trim().parse().ok().filter(|shift| SHIFTS.contains(shift));
    shift.ok_or_else(|| format!("expected a number from {} to {}", SHIFTS.start(), SHIFTS.end()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TaskChoice {
    /// From a prompt alone
    #[value(alias = "text")]
    T2va,
    /// From a prompt, with or without keyframes
    #[value(alias = "keyframes")]
    Fl2va,
    /// From a prompt and references
    #[value(alias = "references")]
    Ref2va,
}

impl From<TaskChoice> for Task {
    fn from(choice: TaskChoice) -> Self {
        match choice {
            TaskChoice::T2va => Self::Text,
            TaskChoice::Fl2va => Self::Keyframes,
            TaskChoice::Ref2va => Self::References,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LayoutChoice {
    /// The folders at the top of the repository
    Diffusers,
    /// Those in FL2VA and Ref2VA
    Original,
}

impl From<LayoutChoice> for Layout {
    fn from(choice: LayoutChoice) -> Self {
        if choice == LayoutChoice::Diffusers { Self::Diffusers } else { Self::Original }
    }
}
