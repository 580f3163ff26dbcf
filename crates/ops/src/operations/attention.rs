//! Attention within one sequence.
//!
//! It serves GQA, and MLA in its absorbed form, where all heads share one key, and the value is the start of that key.

use super::Definition;
use crate::math::{dot, exp, sum, with_fma};
use crate::{Store, Tensor};

/// `output[t, h] = Σ softmax(scale · query[t, h] · key[s])ₛ · value[s]` over all positions, or, if it is causal, over
/// those with `s ≤ S − T + t`.
///
/// Positions are taken in blocks of [`BLOCK`](Self::BLOCK), each with its own largest score, and the blocks are merged
/// in order. No score matrix is held, and a device may work on all blocks at once and still get these bits.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// `[T, heads · key width]`
    pub query: Tensor,
    /// `[S, key_heads · key width]`; the last `T` positions are this step's.
    pub keys: Tensor,
    /// `[S, key_heads · value stride]`, of which each head's first `value width` are used. It may be `keys`.
    pub values: Tensor,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads. Consecutive query heads share one.
    pub key_heads: usize,
    /// The factor of the scores.
    pub scale: f32,
    /// Whether a row sees only the positions up to its own.
    pub causal: bool,
    /// `[T, heads · value width]`
    pub output: Tensor,
}

impl Attention {
    /// The positions in a block.
    pub const BLOCK: usize = 256;

    /// The channels of a query or key head.
    pub fn key_width(&self) -> usize {
        self.query.width() / self.heads
    }

    /// The channels of an output head.
    pub fn value_width(&self) -> usize {
        self.output.width() / self.heads
    }

    /// The distance between the value heads of a position.
    pub fn value_stride(&self) -> usize {
        self.values.width() / self.key_heads
    }

    /// The number of positions that a row of the query attends to.
    pub fn positions_seen(&self, row: usize) -> usize {
        if self.causal { self.keys.rows() - self.query.rows() + row + 1 } else { self.keys.rows() }
    }

    /// One head of one row. `keys` and `values` start at that head's first channel.
    #[inline(always)]
    fn head(&self, query: &[f32], keys: &[f32], values: &[f32], positions: usize, output: &mut [f32]) {
        let (mut largest, mut total) = (f32::MIN, 0.0f32);
        output.fill(0.0);
        for start in (0..positions).step_by(Self::BLOCK) {
            let block = start..positions.min(start + Self::BLOCK);
            let mut scores = Vec::with_capacity(block.len());
            for position in block.clone() {
                scores.push(dot(query, &keys[position * self.keys.width()..][..query.len()]) * self.scale);
            }
            let block_largest = scores.iter().copied().fold(f32::MIN, f32::max);
            let shares: Vec<f32> = scores.iter().map(|score| exp(score - block_largest)).collect();
            let mut block_output = vec![0.0; output.len()];
            for (position, share) in block.zip(&shares) {
                for (sum, value) in block_output.iter_mut().zip(&values[position * self.values.width()..]) {
                    *sum = share.mul_add(*value, *sum);
                }
            }

            let merged_largest = largest.max(block_largest);
            let (earlier, later) = (exp(largest - merged_largest), exp(block_largest - merged_largest));
            largest = merged_largest;
            total = later.mul_add(sum(&shares), earlier * total);
            for (output, block_output) in output.iter_mut().zip(block_output) {
                *output = later.mul_add(block_output, earlier * *output);
            }
        }
        output.iter_mut().for_each(|output| *output /= total);
    }
}

impl Definition for Attention {
    fn fits(&self) -> bool {
        self.heads > 0
            && self.heads.is_multiple_of(self.key_heads)
            && self.query.width() == self.heads * self.key_width()
            && self.keys.width() == self.key_heads * self.key_width()
            && self.values.shape() == [self.keys.rows(), self.key_heads * self.value_stride()]
            && self.output.shape() == [self.query.rows(), self.heads * self.value_width()]
            && self.value_width() <= self.value_stride()
            && self.query.rows() <= self.keys.rows()
    }

    fn reference(&self, store: &Store) {
        let [query, keys, values] = [self.query, self.keys, self.values].map(|tensor| store.get::<f32>(tensor));
        let mut output = store.get_mut::<f32>(self.output);
        let heads = query.chunks(self.key_width()).zip(output.chunks_mut(self.value_width()));
        for (index, (query, output)) in heads.enumerate() {
            let positions = self.positions_seen(index / self.heads);
            let key_head = index % self.heads / (self.heads / self.key_heads);
            let (keys, values) = (&keys[key_head * self.key_width()..], &values[key_head * self.value_stride()..]);
            with_fma(
                #[inline(always)]
                || self.head(query, keys, values, positions, output),
            );
        }
    }
}
