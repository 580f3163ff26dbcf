//! The host's part of decoding: from tiles of patches to frames, one frame at a time.
//!
//! A chunk decodes to a clip and a tail. The tail shows the same time as the start of the next chunk's clip, which
//! fades in from it. Only the last chunk's tail is shown as it is.

use std::collections::VecDeque;

use dipper_media::Picture;
use dipper_network::bytes_of;

use super::tiles::{Grid, fade};
use super::{COLOUR_DEVIATION, COLOUR_MEAN, VideoGeometry};

/// Tiles that wait to become frames.
pub struct Frames {
    geometry: VideoGeometry,
    /// In pixels.
    grid: Grid,
    chunks: usize,
    /// The chunk that the first tile belongs to, and its next frame, counted through its clip and its tail.
    next: (usize, usize),
    /// Each is `[T, h, w][3, frames, pixels, pixels]`.
    tiles: VecDeque<Vec<f32>>,
    /// Used tiles. Fresh memory would cost more in page faults than the copy into it.
    spare: Vec<Vec<f32>>,
    /// `[3, H, W]`
    frame: Vec<f32>,
    /// The frames of the previous chunk's tail.
    tail: Vec<Vec<f32>>,
}

impl Frames {
    pub fn new(geometry: VideoGeometry, cells: &Grid, chunks: usize) -> Self {
        let grid = cells.scaled(geometry.pixels);
        let frame = vec![0.0; 3 * grid.frame[0] * grid.frame[1]];
        let tail = vec![Vec::new(); geometry.tail_frames];
        Self { geometry, grid, chunks, next: (0, 0), tiles: VecDeque::new(), spare: Vec::new(), frame, tail }
    }

    /// The memory that it takes besides the tiles: the tail, a frame and its picture.
    pub fn bytes(geometry: VideoGeometry, cells: &Grid) -> u64 {
        let [height, width] = cells.frame.map(|length| length * geometry.pixels);
        bytes_of(&[[geometry.tail_frames + 2, 3 * height * width]])
    }

    /// Room for the next tile, to be filled at once.
    pub fn next_tile(&mut self, size: usize) -> &mut [f32] {
        self.tiles.push_back(self.spare.pop().unwrap_or_else(|| vec![0.0; size]));
        self.tiles.back_mut().expect("a tile was just added")
    }

    /// The frames whose tiles are all here.
    pub fn ready(&self) -> usize {
        self.tiles.len() / self.grid.count() * (self.geometry.clip_frames + self.geometry.tail_frames) - self.next.1
    }

    /// Makes up to `count` of those, and hands over the ones that are shown.
    pub fn emit<E>(&mut self, count: usize, emit: &mut impl FnMut(&[f32]) -> Result<(), E>) -> Result<(), E> {
        let VideoGeometry { clip_frames, tail_frames, .. } = self.geometry;
        for _ in 0..count.min(self.ready()) {
            let (chunk, index) = self.next;
            self.stitch(index);
            if chunk > 0 && index < tail_frames {
                fade(&self.tail[index], &mut self.frame, std::iter::repeat(index as f32 / tail_frames as f32));
            }
            if index < clip_frames || chunk + 1 == self.chunks {
                emit(&self.frame)?;
            } else {
                self.tail[index - clip_frames].clone_from(&self.frame);
            }
            self.next.1 += 1;
            if self.next.1 == clip_frames + tail_frames {
                self.spare.extend(self.tiles.drain(..self.grid.count()));
                self.next = (chunk + 1, 0);
            }
        }
        Ok(())
    }

    /// Puts frame `index` of the first chunk together.
    fn stitch(&mut self, index: usize) {
        let VideoGeometry { pixels, clip_frames, clip_latents, frames_per_latent, .. } = self.geometry;
        // The first latent frame of a clip or of a tail stands for fewer frames than the network makes of it.
        let unused = clip_latents * frames_per_latent - clip_frames;
        let decoded = index + unused * (1 + index / clip_frames);
        let (time, frame) = (decoded / frames_per_latent, decoded % frames_per_latent);
        let ([height, width], patch) =
            (self.grid.tile.map(|edge| edge / pixels), 3 * frames_per_latent * pixels * pixels);
        for (colour, plane) in self.frame.chunks_mut(self.grid.frame[0] * self.grid.frame[1]).enumerate() {
            self.grid.stitch(plane, |tile, y, line| {
                let patches = self.tiles[tile][(time * height + y / pixels) * width * patch..].chunks_exact(patch);
                let start = ((colour * frames_per_latent + frame) * pixels + y % pixels) * pixels;
                for (run, patch) in line.chunks_exact_mut(pixels).zip(patches) {
                    run.copy_from_slice(&patch[start..][..pixels]);
                }
            });
        }
    }
}

/// Rounds normalised colours `[3, H, W]` to bytes, unless one is not finite.
pub fn picture(frame: &[f32], width: usize, height: usize) -> Option<Picture> {
    /// Adding this leaves a small number in the lowest bits, rounded half to even. Unlike `round_ties_even`, it is
    /// vectorised on every processor.
    const ROUNDER: f32 = (1 << 23) as f32;
    let (mut pixels, mut bytes, mut finite) = (vec![[0; 3]; height * width], vec![0; width], true);
    for (y, line) in pixels.chunks_exact_mut(width).enumerate() {
        for (colour, (mean, deviation)) in COLOUR_MEAN.into_iter().zip(COLOUR_DEVIATION).enumerate() {
            for (byte, value) in bytes.iter_mut().zip(&frame[(colour * height + y) * width..]) {
                finite &= value.is_finite();
                *byte = ((value * deviation + mean).clamp(0.0, 1.0) * 255.0 + ROUNDER).to_bits() as u8;
            }
            line.iter_mut().zip(&bytes).for_each(|(pixel, byte)| pixel[colour] = *byte);
        }
    }
    finite.then(|| Picture { width, height, pixels: pixels.into_flattened() })
}
