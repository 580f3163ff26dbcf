//! Pictures as the vision tower takes them: in pairs, at a size that it can cut into cells, patch by patch.
//!
//! A patch is one row of the tower. A cell is a square of patches, which becomes one token.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use dipper_media::{Filter, Picture};
use dipper_network::{Error, Result};

/// The longer edge over the shorter, beyond which the reference refuses a picture.
const MOST_OBLONG: usize = 200;

/// What each channel's values, from 0 to 1, are standardised with.
#[derive(Clone, Copy, Debug)]
pub struct Levels {
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

/// How pictures, or a video's samples, are prepared.
#[derive(Clone, Copy, Debug)]
pub struct Processor {
    /// The pixels along a cell's edge.
    pub cell: usize,
    /// The bounds on the pixels of a picture, or of all samples together.
    pub least_area: f64,
    pub most_area: f64,
    pub levels: Levels,
}

impl Processor {
    /// The `[width, height]` in whole cells that keeps `count` pictures within the bounds, and their shape nearly.
    pub fn fit(&self, size: [usize; 2], count: usize) -> [usize; 2] {
        let (edges, cell) = (size.map(|edge| edge as f64), self.cell as f64);
        let area = |[width, height]: [f64; 2]| count as f64 * height * width;
        let nearest = edges.map(|edge| (edge / cell).round_ties_even());
        let cells = match area(nearest) * cell * cell {
            rounded if rounded > self.most_area => {
                edges.map(|edge| (edge / (area(edges) / self.most_area).sqrt() / cell).floor().max(1.0))
            }
            rounded if rounded < self.least_area => {
                edges.map(|edge| (edge * (self.least_area / area(edges)).sqrt() / cell).ceil())
            }
            _ => nearest,
        };
        cells.map(|cells| cells as usize * self.cell)
    }

    /// Resizes one of `count` alike pictures. Errors call it `name`.
    pub fn resize(&self, picture: &Picture, count: usize, name: &str) -> Result<Arc<Picture>> {
        let Picture { width, height, .. } = *picture;
        if picture.pixels.is_empty() || width.max(height) > MOST_OBLONG * width.min(height) {
            return Err(Error::Input(format!(
                "{name} is {width}x{height}, but its shorter edge must be at least 1/{MOST_OBLONG} of its longer; crop it"
            )));
        }
        let [width, height] = self.fit([width, height], count);
        Ok(Arc::new(picture.resize(width, height, Filter::Cubic)))
    }
}

/// Two frames that the tower sees together. A still picture is paired with itself.
#[derive(Clone, Debug)]
pub struct Pair {
    /// The frames, resized.
    pub frames: [Arc<Picture>; 2],
    /// The rows of the presentation that its cells fill.
    pub pads: Range<usize>,
    pub(crate) levels: Levels,
}

impl Pair {
    /// The `[rows, columns]` of squares of `edge` pixels.
    pub(crate) fn grid(&self, edge: usize) -> [usize; 2] {
        [self.frames[0].height / edge, self.frames[0].width / edge]
    }

    /// Appends the patch of `edge` pixels at `[row, column]`, standardised: `[channel, frame, y, x]`.
    pub(crate) fn push_patch(&self, [row, column]: [usize; 2], edge: usize, values: &mut Vec<f32>) {
        for channel in 0..3 {
            let (mean, deviation) = (self.levels.mean[channel], self.levels.deviation[channel]);
            for frame in &self.frames {
                for y in row * edge..(row + 1) * edge {
                    let line = &frame.pixels.as_chunks::<3>().0[y * frame.width + column * edge..][..edge];
                    values.extend(line.iter().map(|pixel| (f32::from(pixel[channel]) / 255.0 - mean) / deviation));
                }
            }
        }
    }

    /// The frames that it holds in RAM.
    pub(crate) fn distinct_frames(&self) -> &[Arc<Picture>] {
        if Arc::ptr_eq(&self.frames[0], &self.frames[1]) { &self.frames[..1] } else { &self.frames }
    }
}

impl Hash for Pair {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let Self { frames, pads, levels: Levels { mean, deviation } } = self;
        frames.each_ref().map(|frame| (frame.width, frame.height, &frame.pixels)).hash(state);
        (pads, mean.map(f32::to_bits), deviation.map(f32::to_bits)).hash(state);
    }
}
