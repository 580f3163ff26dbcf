//! The indexer of sparse attention (DeepSeek-V3.2, arXiv:2512.02556), which selects the positions that MLA attends to.
//!
//! Each position keeps one narrow key. A row scores it as `Σₕ wₕ · max(0, qₕ · key)`, and attends to the positions that
//! score highest. The reference code also scales all scores by a positive constant, which changes no choice.

use dipper_ops::Tensor;
use dipper_ops::operations::{IndexKeys, IndexScores, Normalisation, Select, SparseAttention};
use dipper_stream::{StackId, VectorId};

use super::{Pass, Rotation, Span};
use crate::Result;

/// Which of a layer's caches holds the keys. MLA's own comes first.
const CACHE: usize = 1;

/// The positions that a layer attends to.
#[derive(Debug)]
pub(crate) enum Selection {
    All,
    Own(Indexer),
    /// Those that the latest layer with an indexer chose.
    Shared {
        chosen: usize,
    },
}

impl Selection {
    /// The most positions that a row attends to, if there is a limit.
    pub fn chosen(&self) -> Option<usize> {
        match *self {
            Self::All => None,
            Self::Own(Indexer { chosen, .. }) | Self::Shared { chosen } => Some(chosen),
        }
    }

    pub fn indexer(&self) -> Option<&Indexer> {
        if let Self::Own(indexer) = self { Some(indexer) } else { None }
    }
}

#[derive(Debug)]
pub(crate) struct Indexer {
    pub heads: usize,
    pub head_width: usize,
    /// The most positions that a row attends to.
    pub chosen: usize,
    /// That of the key's layer normalisation.
    pub epsilon: f32,
    /// How the leading channels of the queries and the key are turned.
    pub rotation: Option<Rotation>,
    /// From MLA's normalised compressed query.
    pub query: StackId,
    pub key: StackId,
    pub key_norm: VectorId,
    pub key_bias: VectorId,
    pub head_weights: StackId,
}

impl Indexer {
    /// The widths of the work tensors that it takes.
    pub fn work(&self) -> [usize; 2] {
        [self.head_width.max(self.heads), self.heads * self.head_width]
    }

    /// Caches the keys of `input` `[T, D]`, and leaves in the scratch the selections of the rows that need one.
    pub fn select(
        &self,
        pass: &mut Pass,
        spans: &[Span],
        input: Tensor,
        compressed_query: Tensor,
        [narrow, wide]: [Tensor; 2],
    ) -> Result<()> {
        let keys = pass.linear(input, self.key, narrow)?;
        let (weight, bias) = (pass.weights[self.key_norm], Some(pass.weights[self.key_bias]));
        for span in spans {
            pass.record(IndexKeys {
                input: span.of(keys),
                norm: Normalisation { weight, bias, epsilon: self.epsilon },
                angles: self.rotation.map(|_| span.of(pass.scratch.angles)),
                interleaved: self.rotation == Some(Rotation::Interleaved),
                output: span.new_entries(CACHE),
            })?;
        }
        if spans.iter().all(|span| span.positions.end <= self.chosen) {
            return Ok(());
        }
        let weights = pass.linear(input, self.head_weights, narrow)?;
        let query = pass.linear(compressed_query, self.query, wide)?;
        if let Some(rotation) = self.rotation {
            pass.rotate(query, self.head_width, 0, rotation)?;
        }
        spans.iter().try_for_each(|span| self.select_in(pass, span, span.of(query), span.of(weights)))
    }

    /// Scores as many rows at a time as the scratch holds, so that a chunk never has all of its scores at once.
    fn select_in(&self, pass: &mut Pass, span: &Span, query: Tensor, weights: Tensor) -> Result<()> {
        let (room, selected) = (pass.scratch.sparse, span.of(pass.scratch.selected.view(pass.rows, self.chosen)));
        let (count, most) = (span.rows.len(), room.size() / span.positions.end);
        for first in (SparseAttention::dense_rows(span.positions.clone(), self.chosen)..count).step_by(most) {
            let rows = first..count.min(first + most);
            let keys = span.entries(CACHE).slice(0..span.positions.start + rows.end);
            let (query, weights) = (query.slice(rows.clone()), weights.slice(rows.clone()));
            let scores = room.view(rows.len(), keys.rows());
            pass.record(IndexScores { query, weights, keys, output: scores })?;
            pass.record(Select { scores, output: selected.slice(rows) })?;
        }
        Ok(())
    }
}
