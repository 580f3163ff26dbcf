//! Attention whose two products may be made in 8 bits.

use super::{Attention, Definition};
use crate::Store;

/// [`Attention`] on all positions, with a key head for each query head and values as wide as keys.
///
/// A device that has [`Device::quantises_attention`](crate::Device::quantises_attention) rounds the queries, the keys,
/// the values and the softmax's shares to 8-bit integers. How it scales them is its own affair, so the reference is
/// attention itself, which is also what every other device computes.
#[derive(Clone, Copy, Debug)]
pub struct QuantisedAttention(pub Attention);

impl Definition for QuantisedAttention {
    fn fits(&self) -> bool {
        let Self(attention) = self;
        attention.fits()
            && !attention.causal
            && attention.heads == attention.key_heads
            && [attention.value_width(), attention.value_stride()] == [attention.key_width(); 2]
    }

    fn reference(&self, store: &Store) {
        self.0.reference(store);
    }
}
