//! Rotary position embedding.

use super::Definition;
use crate::{Store, Tensor};

/// Turns channels `i` and `i + d/2` of every head as one complex number.
///
/// The host supplies cosines and sines, so that all devices use the same ones, and a model may place rows as it likes.
#[derive(Clone, Copy, Debug)]
pub struct Rotate {
    /// `[T, d]`: a row's `d/2` cosines, then its sines.
    pub angles: Tensor,
    /// `[T, H · d]`, updated.
    pub target: Tensor,
}

impl Rotate {
    /// Turns the heads of one row.
    #[inline(always)]
    pub fn row(angles: &[f32], heads: &mut [f32]) {
        let (cosines, sines) = angles.split_at(angles.len() / 2);
        for head in heads.chunks_exact_mut(angles.len()) {
            let (real, imaginary) = head.split_at_mut(cosines.len());
            for ((real, imaginary), (cosine, sine)) in real.iter_mut().zip(imaginary).zip(cosines.iter().zip(sines)) {
                (*real, *imaginary) = (*real * cosine - *imaginary * sine, *imaginary * cosine + *real * sine);
            }
        }
    }
}

impl Definition for Rotate {
    fn fits(&self) -> bool {
        let [rows, head_width] = self.angles.shape();
        rows == self.target.rows() && head_width.is_multiple_of(2) && self.target.width().is_multiple_of(head_width)
    }

    fn reference(&self, store: &Store) {
        let (angles, mut target) = (store.get(self.angles), store.get_mut(self.target));
        for (angles, heads) in angles.chunks(self.angles.width()).zip(target.chunks_mut(self.target.width())) {
            Self::row(angles, heads);
        }
    }
}
