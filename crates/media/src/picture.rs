//! Pictures in memory.

/// An 8-bit RGB picture.
#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    /// Pixels in a row.
    pub width: usize,
    /// Rows.
    pub height: usize,
    /// `[height, width, 3]`.
    pub pixels: Vec<u8>,
}

impl Picture {
    /// The rectangle whose upper left corner is `(left, top)`. As in Pillow, what lies outside the picture is black.
    pub fn crop(&self, left: usize, top: usize, width: usize, height: usize) -> Picture {
        let mut pixels = vec![0; height * width * 3];
        let length = width.min(self.width.saturating_sub(left)) * 3;
        if length > 0 {
            for (target, source) in pixels.chunks_mut(width * 3).zip(self.pixels.chunks(self.width * 3).skip(top)) {
                target[..length].copy_from_slice(&source[left * 3..][..length]);
            }
        }
        Picture { width, height, pixels }
    }
}
