//! Writes a clip as its frames arrive: an MP4 file, a folder of pictures, or both.

mod built_in;
mod external;
mod folder;
mod mp4;
mod wav;
mod yuv;

use std::fmt;
use std::path::{Path, PathBuf};

use self::built_in::BuiltIn;
use self::external::External;
use self::folder::Folder;
pub use self::folder::is_clip_file;
use crate::error::{Outcome, ensure, writing};
use crate::{Picture, Replacement, Result, Sound};

/// The longest edge that H.264's levels allow, and the most blocks of 16×16 pixels.
const LONGEST_EDGE: usize = 16_384;
const MOST_BLOCKS: usize = 139_264;
const HIGHEST_RATE: u32 = 120;
const MOST_TEXT_BYTES: usize = 16 << 20;
const SOUND_BITS_PER_SECOND: u32 = 256_000;

/// What to write, and where.
#[derive(Clone, Debug)]
pub struct ClipSettings {
    /// The MP4 file. Its name ends in `.mp4`, `.m4v` or `.mov`, and its folder exists.
    pub path: Option<PathBuf>,
    /// A folder for `frame_00001.png` onward and `sound.wav`. It is created if need be.
    pub frames_folder: Option<PathBuf>,
    /// Pixels in a row; even for an MP4.
    pub width: usize,
    /// Rows; even for an MP4.
    pub height: usize,
    /// Frames per second, at most 120.
    pub rate: u32,
    /// Stored in the MP4 and in the WAV.
    pub metadata: Metadata,
}

/// Any text, up to 16 MiB in all. Readers take NUL for the end, so it is stored as `␀`; the rest is kept as it is.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    /// What players show as the clip's name.
    pub title: String,
    /// Anything else.
    pub comment: String,
}

/// What makes the MP4's H.264 and AAC.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Encoder {
    /// `ffmpeg`, with libx264.
    Ffmpeg,
    /// The encoders compiled into this program, whose files are larger.
    BuiltIn {
        /// Why `ffmpeg` is not used.
        reason: String,
    },
}

impl fmt::Display for Encoder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ffmpeg => write!(formatter, "ffmpeg"),
            Self::BuiltIn { reason } => write!(formatter, "the built-in encoders, since {reason}"),
        }
    }
}

/// A place that frames go to. Dropping it leaves nothing behind.
trait Destination: Send {
    fn push(&mut self, frame: &Picture) -> Result<()>;
    fn finish(self: Box<Self>) -> Result<()>;
}

/// Takes the sound in [`start`](Self::start), then each frame in [`push`](Self::push).
///
/// Older outputs are untouched until [`finish`](Self::finish), and dropping the writer removes all that it wrote.
pub struct ClipWriter {
    settings: ClipSettings,
    ffmpeg: PathBuf,
    encoder: Option<Encoder>,
    /// Absent before the start, and again after a failure, so that a clip with a hole cannot be finished.
    destinations: Option<Vec<Box<dyn Destination>>>,
    frame_count: usize,
}

impl ClipWriter {
    /// Checks all that can be checked before there is a clip, and chooses the encoder by trying `ffmpeg` on one frame.
    ///
    /// No process or temporary file outlasts the call.
    pub fn create(settings: &ClipSettings) -> Result<Self> {
        Self::create_with(settings, Path::new("ffmpeg"))
    }

    /// As [`create`](Self::create), with this program in place of the `ffmpeg` on `PATH`.
    pub fn create_with(settings: &ClipSettings, ffmpeg: &Path) -> Result<Self> {
        writing(settings.name(), || settings.check())?;
        let mut settings = settings.clone();
        for text in [&mut settings.metadata.title, &mut settings.metadata.comment] {
            *text = text.replace('\0', "␀");
        }
        // The folder comes first, since the file may be meant to lie in it.
        if let Some(folder) = &settings.frames_folder {
            Folder::create(folder)?;
        }
        let choose = |path: &PathBuf| {
            Replacement::create(path)?;
            Ok(match External::trial(ffmpeg, path, &settings) {
                Ok(()) => Encoder::Ffmpeg,
                Err(crate::Error::Read { reason, .. } | crate::Error::Write { reason, .. }) => {
                    Encoder::BuiltIn { reason }
                }
            })
        };
        let encoder = settings.path.as_ref().map(choose).transpose()?;
        Ok(Self { settings, ffmpeg: ffmpeg.to_owned(), encoder, destinations: None, frame_count: 0 })
    }

    /// The encoder that was chosen, if an MP4 is wanted.
    pub fn encoder(&self) -> Option<&Encoder> {
        self.encoder.as_ref()
    }

    /// Begins the clip with its whole soundtrack, which need not be as long as the frames. Samples are clipped to ±1.
    pub fn start(&mut self, sound: &Sound) -> Result<()> {
        let settings = &self.settings;
        writing(settings.name(), || {
            ensure!(self.destinations.is_none(), "the clip was started twice");
            ensure!(!sound.channels[0].is_empty(), "the sound has no samples");
            sound.check()
        })?;
        let mut destinations: Vec<Box<dyn Destination>> = Vec::new();
        if let Some(folder) = &settings.frames_folder {
            destinations.push(Box::new(Folder::start(folder, sound, &settings.metadata)?));
        }
        if let Some(path) = &settings.path {
            destinations.push(match self.encoder {
                Some(Encoder::Ffmpeg) => Box::new(External::start(&self.ffmpeg, path, settings, sound)?),
                _ => Box::new(BuiltIn::start(path, settings, sound)?),
            });
        }
        (self.destinations, self.frame_count) = (Some(destinations), 0);
        Ok(())
    }

    /// Adds the next frame. A failure abandons the clip.
    pub fn push(&mut self, frame: &Picture) -> Result<()> {
        let mut destinations = self.take_destinations()?;
        writing(self.settings.name(), || frame.check_shape(self.settings.width, self.settings.height))?;
        destinations.iter_mut().try_for_each(|destination| destination.push(frame))?;
        self.destinations = Some(destinations);
        self.frame_count += 1;
        Ok(())
    }

    /// Completes the outputs and puts them in place of any older ones.
    pub fn finish(mut self) -> Result<()> {
        let destinations = self.take_destinations()?;
        writing(self.settings.name(), || {
            ensure!(self.frame_count > 0, "the clip has no frames");
            Ok(())
        })?;
        // One output is worth keeping even if the other fails.
        let outcomes: Vec<Result<()>> = destinations.into_iter().map(Destination::finish).collect();
        outcomes.into_iter().collect()
    }

    fn take_destinations(&mut self) -> Result<Vec<Box<dyn Destination>>> {
        writing(self.settings.name(), || {
            Ok(self.destinations.take().ok_or("the clip was not started, or has failed")?)
        })
    }
}

impl ClipSettings {
    /// What to call the clip in a message.
    fn name(&self) -> &Path {
        self.path.as_deref().or(self.frames_folder.as_deref()).unwrap_or(Path::new("the clip"))
    }

    fn blocks(&self) -> usize {
        self.width.div_ceil(16) * self.height.div_ceil(16)
    }

    fn check(&self) -> Outcome<()> {
        let Self { width, height, rate, .. } = *self;
        crate::picture::check_size(width, height)?;
        ensure!((1..=HIGHEST_RATE).contains(&rate), "{rate} frames a second are outside 1 to {HIGHEST_RATE}");
        let text = self.metadata.title.len() + self.metadata.comment.len();
        ensure!(text <= MOST_TEXT_BYTES, "{text} bytes of metadata are more than the limit of {MOST_TEXT_BYTES}");
        let Some(path) = &self.path else { return Ok(()) };
        let extension = path.extension().unwrap_or_default();
        ensure!(
            ["mp4", "m4v", "mov"].iter().any(|known| extension.eq_ignore_ascii_case(known)),
            "clips are written as MP4; name a file that ends in .mp4, .m4v or .mov"
        );
        ensure!(self.path != self.frames_folder, "the file and the folder of frames need different names");
        ensure!(width % 2 == 0 && height % 2 == 0, "H.264 needs an even width and height, not {width}×{height}");
        ensure!(
            width.max(height) <= LONGEST_EDGE && self.blocks() <= MOST_BLOCKS,
            "{width}×{height} pixels are more than H.264 can hold; write a folder of frames instead"
        );
        Ok(())
    }
}
