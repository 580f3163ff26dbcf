//! A residual connection with a gate for each channel.

use super::Definition;
use crate::{Store, Tensor};

/// The factors with which each row's update joins the residual stream.
#[derive(Clone, Copy, Debug)]
pub struct Gates {
    /// `[entries, width]`
    pub table: Tensor,
    /// `[T, 1]` of `u32`; the caller has checked that each is a row of the table. Without them, all take the first.
    pub choices: Option<Tensor>,
}

/// `target[t] += gate ⊙ input[t]`, by a fused multiply-add.
#[derive(Clone, Copy, Debug)]
pub struct GatedAdd {
    /// `[T, width]`
    pub input: Tensor,
    /// Each row's gate.
    pub gates: Gates,
    /// `[T, width]`, updated.
    pub target: Tensor,
}

impl GatedAdd {
    /// Updates one row.
    #[inline(always)]
    pub fn row(input: &[f32], gate: &[f32], target: &mut [f32]) {
        for ((target, input), gate) in target.iter_mut().zip(input).zip(gate) {
            *target = gate.mul_add(*input, *target);
        }
    }
}

impl Definition for GatedAdd {
    fn fits(&self) -> bool {
        let ([rows, width], Gates { table, choices }) = (self.target.shape(), self.gates);
        self.input.shape() == [rows, width]
            && table.rows() > 0
            && table.width() == width
            && choices.is_none_or(|choices| choices.shape() == [rows, 1])
    }

    fn reference(&self, store: &Store) {
        let (width, choices) = (self.target.width(), self.gates.choices.map(|choices| store.get::<u32>(choices)));
        let (input, table, mut target) =
            (store.get(self.input), store.get(self.gates.table), store.get_mut(self.target));
        for (row, (input, target)) in input.chunks(width).zip(target.chunks_mut(width)).enumerate() {
            let entry = choices.as_ref().map_or(0, |choices| choices[row] as usize);
            Self::row(input, &table[entry * width..][..width], target);
        }
    }
}
