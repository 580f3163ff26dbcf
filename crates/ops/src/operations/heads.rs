//! Makes the queries, keys or values of attention out of a projection.

use super::{Definition, Rotate};
use crate::math::inverse_rms;
use crate::{Store, Tensor};

/// The RMS normalisation of each head.
#[derive(Clone, Copy, Debug)]
pub struct HeadNorm {
    /// `d` values, shared by the heads. Without them the gain is 1.
    pub weight: Option<Tensor>,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// Gathers `heads` heads from each row, normalises each, and turns its leading channels as [`Rotate`] does.
///
/// Head `h` starts at channel `first + h · stride`, so queries, keys and values may lie interleaved in `input`.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// `[T, any width]`
    pub input: Tensor,
    /// Where the first head starts.
    pub first: usize,
    /// The distance between heads.
    pub stride: usize,
    /// The number of heads.
    pub heads: usize,
    /// Their normalisation, if any.
    pub norm: Option<HeadNorm>,
    /// `[T, 2n]` with `2n ≤ d`: a row's cosines, then its sines. Channel `j < n` pairs with `j + n`.
    pub angles: Option<Tensor>,
    /// `[T, heads · d]`
    pub output: Tensor,
}

impl Heads {
    /// The channels of a head.
    pub fn head_width(&self) -> usize {
        self.output.width() / self.heads
    }

    /// Makes the heads of one row. `weight` and `angles` are empty where there are none.
    #[inline(always)]
    pub fn row(&self, input: &[f32], weight: &[f32], angles: &[f32], output: &mut [f32]) {
        for (index, head) in output.chunks_exact_mut(self.head_width()).enumerate() {
            head.copy_from_slice(&input[self.first + index * self.stride..][..head.len()]);
            if let Some(norm) = self.norm {
                let inverse = inverse_rms(head, norm.epsilon);
                for value in head.iter_mut() {
                    *value *= inverse;
                }
                for (value, weight) in head.iter_mut().zip(weight) {
                    *value *= weight;
                }
            }
            if !angles.is_empty() {
                Rotate::halves(angles, &mut head[..angles.len()]);
            }
        }
    }
}

impl Definition for Heads {
    fn fits(&self) -> bool {
        self.heads > 0
            && self.head_width() > 0
            && self.output.shape() == [self.input.rows(), self.heads * self.head_width()]
            && self.first + (self.heads - 1) * self.stride + self.head_width() <= self.input.width()
            && self.norm.and_then(|norm| norm.weight).is_none_or(|weight| weight.size() == self.head_width())
            && self.angles.is_none_or(|angles| {
                angles.rows() == self.input.rows()
                    && angles.width().is_multiple_of(2)
                    && (2..=self.head_width()).contains(&angles.width())
            })
    }

    fn reference(&self, store: &Store) {
        let values = |tensor: Option<Tensor>| tensor.map_or(Vec::new(), |tensor| store.get(tensor).to_vec());
        let weight = values(self.norm.and_then(|norm| norm.weight));
        for (row, output) in store.get_mut(self.output).chunks_mut(self.output.width()).enumerate() {
            let angles = values(self.angles.map(|angles| angles.slice(row..row + 1)));
            self.row(&store.get(self.input.slice(row..row + 1)), &weight, &angles, output);
        }
    }
}
