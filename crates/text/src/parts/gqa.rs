//! Grouped-query attention with rotary positions (Ainslie et al., arXiv:2305.13245; Su et al., arXiv:2104.09864).

use dipper_ops::Tensor;
use dipper_ops::operations::{Attention, Duplicate, Rotate};
use dipper_stream::{StackId, StateShape};

use super::{Pass, Span};
use crate::Result;

#[derive(Debug)]
pub(crate) struct Gqa {
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    /// The factor of the scores.
    pub scale: f32,
    pub query: StackId,
    pub key: StackId,
    pub value: StackId,
    pub output: StackId,
}

impl Gqa {
    pub fn state(&self) -> StateShape {
        StateShape { fixed: Vec::new(), caches: vec![self.key_heads * self.head_width; 2] }
    }

    pub fn work(&self) -> [usize; 4] {
        [self.heads, self.key_heads, self.key_heads, self.heads].map(|heads| heads * self.head_width)
    }

    pub fn forward(&self, pass: &mut Pass, spans: &[Span], input: Tensor, output: Tensor) -> Result<()> {
        let [query, key, value, mixed] = pass.work(self.work());
        pass.linear(input, self.query, query)?;
        pass.linear(input, self.key, key)?;
        pass.linear(input, self.value, value)?;
        let angles = pass.scratch.angles.view(pass.rows, self.head_width);
        pass.record(Rotate { angles, target: query })?;
        pass.record(Rotate { angles, target: key })?;
        pass.for_each(spans, |pass, span| {
            pass.record(Duplicate { input: span.of(key), output: span.new_entries(0) })?;
            pass.record(Duplicate { input: span.of(value), output: span.new_entries(1) })?;
            pass.record(Attention {
                query: span.of(query),
                keys: span.entries(0),
                values: span.entries(1),
                heads: self.heads,
                key_heads: self.key_heads,
                scale: self.scale,
                causal: true,
                output: span.of(mixed),
            })
        })?;
        pass.linear(mixed, self.output, output).map(drop)
    }
}

/// The angles by which positions turn a head's channels.
#[derive(Debug)]
pub(crate) struct Rotary {
    frequencies: Vec<f32>,
}

impl Rotary {
    /// Frequencies and angles are rounded to `f32`, as they were in training.
    pub fn new(theta: f64, head_width: usize) -> Self {
        let frequency = |pair| 1.0 / theta.powf(f64::from((2 * pair) as f32 / head_width as f32)) as f32;
        Self { frequencies: (0..head_width / 2).map(frequency).collect() }
    }

    pub fn head_width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// A position's cosines, then its sines.
    pub fn angles(&self, position: usize) -> impl Iterator<Item = f32> {
        let angles = self.frequencies.iter().map(move |frequency| f64::from(position as f32 * frequency));
        angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32)
    }
}
