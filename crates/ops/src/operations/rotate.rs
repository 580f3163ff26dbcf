//! Rotary position embedding.

use super::Definition;
use crate::{Store, Tensor};

/// Turns `n` pairs of channels of every head, each as one complex number.
///
/// The host supplies cosines and sines, so that all devices use the same ones, and a model may place rows as it likes.
#[derive(Clone, Copy, Debug)]
pub struct Rotate {
    /// `[T, 2n]`: a row's cosines, then its sines.
    pub angles: Tensor,
    /// `d`
    pub head_width: usize,
    /// Where in a head the `2n` channels start.
    pub first: usize,
    /// Whether pair `i` of those is `(2i, 2i + 1)`, and not `(i, i + n)`.
    pub interleaved: bool,
    /// `[T, H · d]`, updated.
    pub target: Tensor,
}

impl Rotate {
    /// Turns whole heads, pairing their halves.
    pub fn whole(angles: Tensor, target: Tensor) -> Self {
        Self { angles, head_width: angles.width(), first: 0, interleaved: false, target }
    }

    /// Whether it is [`whole`](Self::whole).
    pub fn is_whole(&self) -> bool {
        self.head_width == self.angles.width() && !self.interleaved
    }

    /// Turns the first half of `channels` with the second.
    #[inline(always)]
    pub fn halves(angles: &[f32], channels: &mut [f32]) {
        let (cosines, sines) = angles.split_at(angles.len() / 2);
        let (real, imaginary) = channels.split_at_mut(cosines.len());
        for ((real, imaginary), (cosine, sine)) in real.iter_mut().zip(imaginary).zip(cosines.iter().zip(sines)) {
            (*real, *imaginary) = (*real * cosine - *imaginary * sine, *imaginary * cosine + *real * sine);
        }
    }

    #[inline(always)]
    fn neighbours(angles: &[f32], channels: &mut [f32]) {
        let (cosines, sines) = angles.split_at(angles.len() / 2);
        for ([real, imaginary], (cosine, sine)) in channels.as_chunks_mut().0.iter_mut().zip(cosines.iter().zip(sines))
        {
            (*real, *imaginary) = (*real * cosine - *imaginary * sine, *imaginary * cosine + *real * sine);
        }
    }

    /// Turns the heads of one row.
    #[inline(always)]
    pub fn row(&self, angles: &[f32], heads: &mut [f32]) {
        for head in heads.chunks_exact_mut(self.head_width) {
            let channels = &mut head[self.first..][..angles.len()];
            if self.interleaved { Self::neighbours(angles, channels) } else { Self::halves(angles, channels) }
        }
    }
}

impl Definition for Rotate {
    fn fits(&self) -> bool {
        let [rows, turned] = self.angles.shape();
        rows == self.target.rows()
            && turned.is_multiple_of(2)
            && self.first + turned <= self.head_width
            && self.target.width().is_multiple_of(self.head_width)
    }

    fn reference(&self, store: &Store) {
        let (angles, mut target) = (store.get(self.angles), store.get_mut(self.target));
        for (angles, heads) in angles.chunks(self.angles.width()).zip(target.chunks_mut(self.target.width())) {
            self.row(angles, heads);
        }
    }
}
