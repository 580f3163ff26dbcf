//! Multi-head latent attention (DeepSeek-V2, arXiv:2405.04434), with an optional gate, over all positions or a selection.
//!
//! A position keeps only `[c | e]`: the compressed key and value, and a key part that all heads share. Keys and values
//! are never expanded. With a head's expansions `Bk` and `Bv`, `q · Bk c = Bkᵀq · c` and `Σ p · Bv c = Bv Σ p · c`.
//! Only `e` and the channels of the queries that meet it can be rotated.

use dipper_ops::Tensor;
use dipper_ops::operations::{Attention, Gate, HeadLinear, SparseAttention};
use dipper_stream::{StackId, StateShape, VectorId};

use super::{Dense, Indexer, Pass, Rotation, Selection, Span};
use crate::Result;

/// The epsilon of the two inner norms, which is fixed in the reference code and not in the config.
const EPSILON: f32 = 1e-6;

#[derive(Debug)]
pub(crate) enum Query {
    Direct(StackId),
    Compressed { rank: usize, down: Dense, norm: VectorId, up: StackId },
}

#[derive(Debug)]
pub(crate) struct Mla {
    pub heads: usize,
    /// The width of `c`.
    pub rank: usize,
    /// The width of a head's own part of a key.
    pub own_width: usize,
    /// The width of `e`.
    pub shared_width: usize,
    pub value_width: usize,
    /// The factor of the scores.
    pub scale: f32,
    pub rotation: Option<Rotation>,
    pub selection: Selection,
    pub query: Query,
    pub compress: Dense,
    pub compressed_norm: VectorId,
    /// `Bkᵀ` for each head.
    pub key_expansion: StackId,
    /// `Bv` for each head.
    pub value_expansion: StackId,
    pub gate: Option<StackId>,
    pub output: Dense,
}

impl Mla {
    pub fn state(&self) -> StateShape {
        let index_width = self.selection.indexer().map(|indexer| indexer.head_width);
        StateShape {
            fixed: Vec::new(),
            caches: [self.rank + self.shared_width].into_iter().chain(index_width).collect(),
        }
    }

    pub fn work(&self) -> [usize; 4] {
        let query_rank = if let Query::Compressed { rank, .. } = self.query { rank } else { 0 };
        let [index_narrow, index_wide] = self.selection.indexer().map_or([0; 2], Indexer::work);
        [
            query_rank.max(self.rank + self.shared_width).max(index_narrow),
            self.heads * (self.own_width + self.shared_width).max(self.value_width),
            query_rank.max(self.heads * (self.rank + self.shared_width)),
            (self.heads * self.rank.max(self.value_width)).max(index_wide),
        ]
    }

    pub fn forward(&self, pass: &mut Pass, spans: &[Span], input: Tensor, output: Tensor) -> Result<()> {
        let [narrow, by_head, absorbed, mixed] = pass.work(self.work());
        let (source, matrix) = match self.query {
            Query::Direct(matrix) => (input, matrix),
            Query::Compressed { down, norm, up, .. } => {
                let compressed = pass.dense(input, down, narrow)?;
                (pass.norm(compressed, norm, EPSILON, absorbed)?, up)
            }
        };
        let query = pass.linear(source, matrix, by_head)?;
        if let Some(indexer) = self.selection.indexer() {
            indexer.select(pass, spans, input, source, [narrow, mixed])?;
        }
        let absorbed = absorbed.view(pass.rows, self.heads * (self.rank + self.shared_width));
        pass.record(HeadLinear { input: query, weights: pass.weights[self.key_expansion], output: absorbed })?;

        let entries = pass.dense(input, self.compress, narrow)?; // [T, c | e]
        if let Some(rotation) = self.rotation {
            pass.rotate(absorbed, entries.width(), self.rank, rotation)?;
            pass.rotate(entries, entries.width(), self.rank, rotation)?;
        }
        let mixed = mixed.view(pass.rows, self.heads * self.rank);
        pass.for_each(spans, |pass, span| {
            pass.norm(span.of(entries), self.compressed_norm, EPSILON, span.new_entries(0))?;
            self.attend(pass, span, span.of(absorbed), span.of(mixed))
        })?;

        let values = by_head.view(pass.rows, self.heads * self.value_width);
        pass.record(HeadLinear { input: mixed, weights: pass.weights[self.value_expansion], output: values })?;
        if let Some(gate) = self.gate {
            let [.., room] = pass.work(self.work());
            let gate = pass.linear(input, gate, room)?;
            pass.record(Gate { gate, target: values })?;
        }
        pass.dense(values, self.output, output).map(drop)
    }

    fn attend(&self, pass: &mut Pass, span: &Span, query: Tensor, output: Tensor) -> Result<()> {
        let (entries, heads, scale) = (span.entries(0), self.heads, self.scale);
        let Some(chosen) = self.selection.chosen() else {
            let (keys, values) = (entries, entries);
            return pass.record(Attention { query, keys, values, heads, key_heads: 1, scale, causal: true, output });
        };
        let (positions, scratch) = (span.of(pass.scratch.selected.view(pass.rows, chosen)), pass.scratch.sparse);
        pass.record(SparseAttention { query, entries, positions, heads, scale, scratch, output })
    }
}
