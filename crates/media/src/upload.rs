//! A first look at a stranger's files, before anything decodes them.
//!
//! `ffmpeg` follows playlists and the like to other files of this machine. It tells a file's kind in the same way each
//! time, so one that has passed here makes it open no other.

use std::path::Path;

use image::ImageDecoder;

use crate::error::{Outcome, reading};
use crate::ffmpeg::Invocation;
use crate::probe::Tracks;
use crate::sound::Decoder;
use crate::{Result, picture};

/// The kinds that hold all their data themselves. References to other files in MP4 are off unless asked for.
const SELF_CONTAINED: &str = "mov,matroska,avi,mpeg,mpegts,flv,asf,gif,ogg,wav,w64,aiff,caf,flac,mp3,aac";

/// The width and height in a picture's header.
pub fn picture_size(path: &Path) -> Result<[usize; 2]> {
    reading(path, |file| {
        let (width, height) = picture::decoder(&file)?.0.dimensions();
        Ok([width as usize, height as usize])
    })
}

/// The width and height of a video that names no other file.
pub fn video_size(path: &Path) -> Result<[usize; 2]> {
    reading(path, |_| Ok(tracks(path)?.video.ok_or("it has no video track")?.size))
}

/// Fails unless a sound names no other file.
pub fn check_sound(path: &Path) -> Result<()> {
    reading(path, |file| if Decoder::open(file).is_some() { Ok(()) } else { tracks(path).map(drop) })
}

fn tracks(path: &Path) -> Outcome<Tracks> {
    let ffprobe = Invocation::new("ffprobe").options("-format_whitelist").options(SELF_CONTAINED);
    Tracks::probe_with(ffprobe, path).map_err(|reason| match reason.to_string().contains("not on whitelist") {
        true => "it is a playlist or of a rare kind; convert it to MP4 or WAV".into(),
        false => reason,
    })
}
