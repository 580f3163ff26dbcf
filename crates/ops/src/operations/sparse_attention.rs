//! MLA's absorbed form over the positions that were selected for each row.

use std::ops::Range;

use super::{Attention, Definition, Operation, chunks};
use crate::{Store, Tensor};

/// `output[i, t] = source[positions[t, i]]`. A position beyond the source's last stands for that.
#[derive(Clone, Copy, Debug)]
pub struct Gather {
    /// `[S, width]`
    pub source: Tensor,
    /// `[T, k]` of `u32`.
    pub positions: Tensor,
    /// `[k, T · width]`
    pub output: Tensor,
}

impl Definition for Gather {
    fn fits(&self) -> bool {
        let [rows, chosen] = self.positions.shape();
        self.source.size() > 0 && self.output.shape() == [chosen, rows * self.source.width()]
    }

    fn reference(&self, store: &Store) {
        let (source, positions) = (store.get::<f32>(self.source), store.get::<u32>(self.positions));
        let ([rows, chosen], [count, width]) = (self.positions.shape(), self.source.shape());
        for (index, output) in store.get_mut::<f32>(self.output).chunks_mut(width).enumerate() {
            let position = (positions[index % rows * chosen + index / rows] as usize).min(count - 1);
            output.copy_from_slice(&source[position * width..][..width]);
        }
    }
}

/// Causal [`Attention`] with one key head, whose start is the value, in which a row attends to at most `k` positions.
///
/// A row that sees no more than `k` attends to them all, and its list is not read.
#[derive(Clone, Copy, Debug)]
pub struct SparseAttention {
    /// `[T, heads · width]`
    pub query: Tensor,
    /// `[S, width]`; the last `T` positions are this step's.
    pub entries: Tensor,
    /// `[T, k]` of `u32`: each row's positions, in the order in which they are summed.
    pub positions: Tensor,
    /// The number of query heads.
    pub heads: usize,
    /// The factor of the scores.
    pub scale: f32,
    /// Room for the `k · width` values of one or more rows. How many changes no result in `exact`.
    pub scratch: Tensor,
    /// `[T, heads · value width]`
    pub output: Tensor,
}

impl SparseAttention {
    /// Of the rows at these positions, the leading ones that see no more than `chosen`.
    pub fn dense_rows(positions: Range<usize>, chosen: usize) -> usize {
        chosen.saturating_sub(positions.start).min(positions.len())
    }

    /// Causal attention of some rows to all positions.
    pub fn dense(&self, rows: Range<usize>) -> Attention {
        let keys = self.entries.slice(0..self.entries.rows() - self.query.rows() + rows.end);
        let (query, output) = (self.query.slice(rows.clone()), self.output.slice(rows));
        Attention {
            query,
            keys,
            values: keys,
            heads: self.heads,
            key_heads: 1,
            scale: self.scale,
            causal: true,
            output,
        }
    }

    /// The rows whose lists are read.
    pub fn sparse_rows(&self) -> Range<usize> {
        let (rows, positions) = (self.query.rows(), self.entries.rows());
        Self::dense_rows(positions - rows..positions, self.positions.width())..rows
    }

    /// The operations that it stands for. Rows that are gathered together become the key heads of one row.
    pub fn parts(&self) -> impl Iterator<Item = Operation> {
        let (sparse, chosen, width) = (self.sparse_rows(), self.positions.width(), self.entries.width());
        let gathered = chunks(sparse.len(), self.scratch.size() / (chosen * width)).flat_map(move |run| {
            let (key_heads, rows) = (run.len(), sparse.start + run.start..sparse.start + run.end);
            let joined = |tensor: Tensor| tensor.slice(rows.clone()).view(1, key_heads * tensor.width());
            let (keys, heads) = (self.scratch.view(chosen, key_heads * width), key_heads * self.heads);
            let (query, output) = (joined(self.query), joined(self.output));
            [
                Gather { source: self.entries, positions: self.positions.slice(rows), output: keys }.into(),
                Attention { query, keys, values: keys, heads, key_heads, scale: self.scale, causal: false, output }
                    .into(),
            ]
        });
        (sparse.start > 0).then(|| self.dense(0..sparse.start).into()).into_iter().chain(gathered)
    }
}

impl Definition for SparseAttention {
    fn fits(&self) -> bool {
        let [rows, chosen] = self.positions.shape();
        (self.query.rows(), self.output.rows()) == (rows, rows)
            && rows <= self.entries.rows()
            && (1..=self.scratch.size()).contains(&(chosen * self.entries.width()))
            && self.dense(0..rows).fits()
    }

    fn reference(&self, store: &Store) {
        self.parts().for_each(|part| part.reference(store));
    }
}
