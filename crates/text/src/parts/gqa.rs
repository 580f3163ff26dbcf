//! Grouped-query attention with rotary positions (Ainslie et al., arXiv:2305.13245).

use dipper_ops::Tensor;
use dipper_ops::operations::{Attention, Clamp, Duplicate};
use dipper_stream::{StateShape, VectorId};

use super::{Dense, Pass, Rotation, Span};
use crate::Result;

/// The RMS normalisation of queries and keys, in runs as long as the weights: a head each, or all heads together.
#[derive(Debug)]
pub(crate) struct QueryKeyNorms {
    pub weights: [VectorId; 2],
    pub epsilon: f32,
}

#[derive(Debug)]
pub(crate) struct Gqa {
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    /// The factor of the scores.
    pub scale: f32,
    pub query: Dense,
    pub key: Dense,
    pub value: Dense,
    pub output: Dense,
    pub norms: Option<QueryKeyNorms>,
    /// The largest size of a query's, key's or value's channel, after the norms.
    pub limit: Option<f32>,
}

impl Gqa {
    pub fn state(&self) -> StateShape {
        StateShape { fixed: Vec::new(), caches: vec![self.key_heads * self.head_width; 2] }
    }

    pub fn work(&self) -> [usize; 5] {
        let raw_key_heads = if self.norms.is_some() { self.key_heads } else { 0 };
        [self.heads, self.key_heads, self.key_heads, self.heads, raw_key_heads].map(|heads| heads * self.head_width)
    }

    pub fn forward(&self, pass: &mut Pass, spans: &[Span], input: Tensor, output: Tensor) -> Result<()> {
        let [query, key, value, mixed, raw_key] = pass.work(self.work());
        let raw = if self.norms.is_some() { [mixed, raw_key] } else { [query, key] };
        pass.dense(input, self.query, raw[0])?;
        pass.dense(input, self.key, raw[1])?;
        pass.dense(input, self.value, value)?;
        if let Some(QueryKeyNorms { weights, epsilon }) = self.norms {
            for ((raw, weight), room) in raw.into_iter().zip(weights).zip([query, key]) {
                let width = pass.weights[weight].size();
                pass.norm(raw.view(raw.size() / width, width), weight, epsilon, room)?;
            }
        }
        if let Some(limit) = self.limit {
            [query, key, value].into_iter().try_for_each(|target| pass.record(Clamp { limit, target }))?;
        }
        pass.rotate(query, self.head_width, 0, Rotation::Halves)?;
        pass.rotate(key, self.head_width, 0, Rotation::Halves)?;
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
        pass.dense(mixed, self.output, output).map(drop)
    }
}
