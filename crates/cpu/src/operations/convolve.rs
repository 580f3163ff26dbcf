//! KDA's short causal convolution.

use std::ops::Range;

use dipper_ops::math::silu;
use dipper_ops::operations::Convolve;

use super::{Context, row_of};
use crate::memory::{Disjoint, Scratch, carve};
use crate::simd::{Simd, vectorised};

/// The channels that go through all rows together.
const STRIP: usize = 128;

pub fn run<S: Simd>(context: &mut Context<S>, convolve: &Convolve) {
    let (simd, store, [rows, width]) = (context.simd, context.store, convolve.target.shape());
    let (mut history, mut target) = (store.get_mut(convolve.history), store.get_mut(convolve.target));
    let (taps, history, target) = (&*store.get(convolve.taps), Disjoint::new(&mut history), Disjoint::new(&mut target));
    let convolution = Convolution { taps, history: &history, first_kept: 0, target: &target, rows, width };
    context.pool.spread(width.div_ceil(STRIP), 4 * rows * taps.len(), &|strips, scratch| {
        for strip in strips {
            // SAFETY: each strip is one item.
            unsafe { convolution.apply(simd, strip * STRIP..width.min((strip + 1) * STRIP), scratch) };
        }
    });
}

/// A convolution whose channels threads share out.
pub struct Convolution<'a> {
    /// `[width, K]`
    pub taps: &'a [f32],
    /// Rows of `width`, of which this convolution has `K − 1`.
    pub history: &'a Disjoint<'a, f32>,
    /// The first of those rows.
    pub first_kept: usize,
    /// `[rows, width]`
    pub target: &'a Disjoint<'a, f32>,
    pub rows: usize,
    pub width: usize,
}

impl Convolution<'_> {
    /// Convolves some channels of every row.
    ///
    /// # Safety
    ///
    /// No other thread may use these channels of the history or the target.
    pub unsafe fn apply<S: Simd>(&self, simd: S, channels: Range<usize>, scratch: &mut Scratch) {
        let (count, length) = (channels.len(), self.taps.len() / self.width);
        let room = &mut scratch.take::<f32>(2 * length * count);
        // Both are [K, count]. The window is a ring, which holds the history and then the rows.
        let (taps, window) = (carve(room, length * count), carve(room, length * count));
        for (tap, taps) in taps.chunks_exact_mut(count).enumerate() {
            for (copy, all) in taps.iter_mut().zip(self.taps[channels.start * length..].chunks_exact(length)) {
                *copy = all[tap];
            }
        }
        // SAFETY: the caller gives these channels to this thread, which uses one row of them at a time.
        let kept =
            |row: usize| unsafe { self.history.part((self.first_kept + row) * self.width + channels.start, count) };
        for row in 0..length - 1 {
            window[row * count..][..count].copy_from_slice(kept(row));
        }
        vectorised!(simd, {
            for row in 0..self.rows {
                // SAFETY: as above.
                let target = unsafe { self.target.part(row * self.width + channels.start, count) };
                window[(row + length - 1) % length * count..][..count].copy_from_slice(target);
                target.fill(0.0);
                for tap in 0..length {
                    let (taps, inputs) = (row_of(taps, tap, count), row_of(window, (row + tap) % length, count));
                    for channel in 0..count {
                        target[channel] = taps[channel].mul_add(inputs[channel], target[channel]);
                    }
                }
                for sum in target {
                    *sum = silu(*sum);
                }
            }
        });
        for row in 0..length - 1 {
            kept(row).copy_from_slice(row_of(window, (self.rows + row) % length, count));
        }
    }
}
