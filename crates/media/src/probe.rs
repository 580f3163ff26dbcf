//! Asks `ffprobe` what a file holds.

use std::io::Read;
use std::path::Path;

use serde_json::Value;

use crate::error::Outcome;
use crate::ffmpeg::Invocation;

/// The tracks that a player would choose.
pub struct Tracks {
    pub video: Option<VideoTrack>,
    pub sound: Option<SoundTrack>,
}

pub struct VideoTrack {
    pub index: u64,
    /// Width and height as stored.
    pub size: [usize; 2],
    /// Mean frames per second, as a numerator and a denominator.
    pub rate: Option<[u64; 2]>,
    /// A pixel's width over its height, once the picture is upright.
    pub pixel_shape: f64,
}

pub struct SoundTrack {
    pub index: u64,
    pub rate: u32,
    pub is_mono: bool,
}

impl Tracks {
    pub fn probe(path: &Path) -> Outcome<Self> {
        Self::probe_with(Invocation::new("ffprobe"), path)
    }

    pub fn probe_with(ffprobe: Invocation, path: &Path) -> Outcome<Self> {
        let mut process = ffprobe.options("-show_streams -of json").input(path).source()?;
        let mut report = Vec::new();
        process.output().read_to_end(&mut report)?;
        process.wait()?;
        let report: Value = serde_json::from_str(&String::from_utf8_lossy(&report))
            .map_err(|error| format!("ffprobe's report makes no sense: {error}"))?;
        let choose = |kind: &str| {
            let streams = report["streams"].as_array()?.iter();
            // Cover art is listed as a video.
            let streams = streams.filter(|it| it["codec_type"] == kind && it["disposition"]["attached_pic"] != 1);
            streams.min_by_key(|stream| stream["disposition"]["default"] != 1)
        };
        Ok(Self { video: choose("video").map(VideoTrack::new), sound: choose("audio").map(SoundTrack::new) })
    }
}

impl VideoTrack {
    fn new(stream: &Value) -> Self {
        let mut side_data = stream["side_data_list"].as_array().into_iter().flatten();
        let degrees = side_data.find_map(|data| data["rotation"].as_f64()).unwrap_or(0.0);
        let is_on_its_side = (degrees.rem_euclid(180.0) - 90.0).abs() < 1.0;
        let [wide, high] = ratio(&stream["sample_aspect_ratio"]).unwrap_or([1, 1]).map(|term| term as f64);
        Self {
            index: stream["index"].as_u64().unwrap_or(0),
            size: ["width", "height"].map(|edge| stream[edge].as_u64().unwrap_or(0) as usize),
            rate: ratio(&stream["avg_frame_rate"]).or_else(|| ratio(&stream["r_frame_rate"])),
            pixel_shape: if is_on_its_side { high / wide } else { wide / high },
        }
    }
}

impl SoundTrack {
    fn new(stream: &Value) -> Self {
        Self {
            index: stream["index"].as_u64().unwrap_or(0),
            rate: stream["sample_rate"].as_str().and_then(|rate| rate.parse().ok()).unwrap_or(0),
            is_mono: stream["channels"] == 1,
        }
    }
}

/// `30000/1001` or `4:3`. A zero stands for unknown.
fn ratio(text: &Value) -> Option<[u64; 2]> {
    let (numerator, denominator) = text.as_str()?.split_once(['/', ':'])?;
    Some([numerator.parse().ok()?, denominator.parse().ok()?]).filter(|terms| !terms.contains(&0))
}
