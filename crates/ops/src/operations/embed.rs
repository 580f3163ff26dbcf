//! Looks tokens up in an embedding table.

use super::Definition;
use crate::{Store, Tensor, Weights};

/// `output[t] = scale · table[ids[t]]`. The caller has checked that every id is a row of the table.
#[derive(Clone, Copy, Debug)]
pub struct Embed {
    /// `[T, 1]` of `u32`.
    pub ids: Tensor,
    /// One matrix `[vocabulary, width]`.
    pub table: Weights,
    /// The factor of the result.
    pub scale: f32,
    /// `[T, width]`
    pub output: Tensor,
}

impl Definition for Embed {
    fn fits(&self) -> bool {
        self.table.count == 1 && self.output.shape() == [self.ids.size(), self.table.columns]
    }

    fn reference(&self, store: &Store) {
        let table = &store.matrices(self.table)[0];
        let mut output = store.get_mut::<f32>(self.output);
        for (id, row) in store.get::<u32>(self.ids).iter().zip(output.chunks_mut(table.columns())) {
            table.decode_row(*id as usize, row);
            row.iter_mut().for_each(|value| *value *= self.scale);
        }
    }

    fn weight_bytes(&self) -> usize {
        self.table.matrix_bytes() / self.table.rows * self.ids.size()
    }
}
