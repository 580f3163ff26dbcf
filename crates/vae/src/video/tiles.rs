//! How a frame is cut into overlapping tiles, and put together again.
//!
//! The networks were trained on tiles of one size, and other sizes leave a grid in the picture. So the size is part of
//! the model, and no plan may change it.

/// The tiles' edge and their least overlap, in latent cells.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub size: usize,
    pub overlap: usize,
}

impl Tiling {
    /// Where the tiles along an axis of `length` cells start.
    pub fn starts(self, length: usize) -> Vec<usize> {
        let step = self.size - self.overlap;
        let seams = length.saturating_sub(self.size).div_ceil(step);
        // The cells by which the tiles would overshoot widen the overlaps in turn, from the first.
        let spare = seams * step - length.saturating_sub(self.size);
        let later = (1..=seams).map(|tile| tile * (step - spare / seams) - tile.min(spare % seams));
        [0].into_iter().chain(later).collect()
    }

    /// The tiles of a frame of `[h, w]` cells.
    pub fn grid(self, frame: [usize; 2]) -> Grid {
        Grid { frame, tile: frame.map(|length| length.min(self.size)), starts: frame.map(|length| self.starts(length)) }
    }
}

/// The tiles of a frame, which are counted row by row. Each field is for the height, then the width.
pub struct Grid {
    pub frame: [usize; 2],
    pub tile: [usize; 2],
    starts: [Vec<usize>; 2],
}

impl Grid {
    /// The same in pixels.
    pub fn scaled(&self, pixels: usize) -> Self {
        Self {
            frame: self.frame.map(|length| length * pixels),
            tile: self.tile.map(|length| length * pixels),
            starts: self.starts.each_ref().map(|starts| starts.iter().map(|start| start * pixels).collect()),
        }
    }

    pub fn count(&self) -> usize {
        self.starts[0].len() * self.starts[1].len()
    }

    /// A tile's top and left.
    pub fn corner(&self, tile: usize) -> [usize; 2] {
        let [tops, lefts] = &self.starts;
        [tops[tile / lefts.len()], lefts[tile % lefts.len()]]
    }

    /// Puts one channel of a frame together. `read(tile, y, line)` gives a line of a tile.
    ///
    /// Each tile fades in from the tile above and then from the tile to its left, both as the network gave them.
    pub fn stitch(&self, plane: &mut [f32], read: impl Fn(usize, usize, &mut [f32])) {
        let ([tops, lefts], [height, width]) = (&self.starts, self.tile);
        let [mut raw, mut left, mut above, mut faded] = [(); 4].map(|()| vec![0.0; width]);
        let shares: Vec<Vec<f32>> = (0..lefts.len()).map(|column| ramp(overlap(lefts, width, column))).collect();
        for (y, line) in plane.chunks_exact_mut(self.frame[1]).enumerate() {
            let row = tops.partition_point(|top| *top <= y) - 1;
            let (y, shared_lines) = (y - tops[row], overlap(tops, height, row));
            for (column, (start, shares)) in lefts.iter().zip(&shares).enumerate() {
                let tile = row * lefts.len() + column;
                read(tile, y, &mut raw);
                faded.copy_from_slice(&raw);
                if y < shared_lines {
                    read(tile - lefts.len(), height - shared_lines + y, &mut above);
                    fade(&above, &mut faded, std::iter::repeat(y as f32 / shared_lines as f32));
                }
                fade(&left[width - shares.len()..], &mut faded, shares.iter().copied());
                // The next tile overwrites what the two share.
                line[*start..][..width].copy_from_slice(&faded);
                std::mem::swap(&mut raw, &mut left);
            }
        }
    }
}

/// What tile `index` shares with the one before.
fn overlap(starts: &[usize], size: usize, index: usize) -> usize {
    index.checked_sub(1).map_or(0, |before| starts[before] + size - starts[index])
}

fn ramp(length: usize) -> Vec<f32> {
    (0..length).map(|index| index as f32 / length as f32).collect()
}

/// `later = (1 − share) · earlier + share · later`.
pub fn fade(earlier: &[f32], later: &mut [f32], shares: impl Iterator<Item = f32>) {
    for ((later, earlier), share) in later.iter_mut().zip(earlier).zip(shares) {
        *later = (1.0 - share) * earlier + share * *later;
    }
}
