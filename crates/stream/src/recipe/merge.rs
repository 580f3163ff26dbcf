//! Adds an update to rows of a matrix. At rank 128 that is 256 operations a weight, and most of the time of loading.

use super::decode::{read_floats, read_values, rotate};
use super::{Change, Run, Update, row_length};
use crate::Result;

/// The rows and columns whose sums stay in registers: twelve of AVX2's sixteen, or 24 of NEON's 32.
const ROWS: usize = 6;
const STRIP: usize = 16;

/// An update that is ready to be added to weights, as they are rotated in their file.
pub(super) struct Merger<'a> {
    update: &'a Update,
    rotation: Option<usize>,
    /// `[strips, rank]`: the factor `down`, padded with zeros.
    strips: Vec<[f32; STRIP]>,
}

impl<'a> Merger<'a> {
    /// The most memory that one takes.
    pub fn bytes(update: &Update) -> u64 {
        let Change::LowRank { down, .. } = &update.change else { return 0 };
        (3 * down.shape[0] * row_length(down).next_multiple_of(STRIP) * size_of::<f32>()) as u64
    }

    pub fn new(update: &'a Update, rotation: Option<usize>) -> Result<Self> {
        let mut strips = Vec::new();
        if let Change::LowRank { down, .. } = &update.change {
            let (rank, columns, mut values) = (down.shape[0], row_length(down), read_floats(&update.file, down)?);
            rotation.into_iter().for_each(|group| rotate(&mut values, group));
            strips.resize(columns.div_ceil(STRIP) * rank, [0.0; STRIP]);
            for (term, row) in values.chunks(columns).enumerate() {
                for (strip, piece) in row.chunks(STRIP).enumerate() {
                    strips[strip * rank + term][..piece.len()].copy_from_slice(piece);
                }
            }
        }
        Ok(Self { update, rotation, strips })
    }

    /// `values` is `[rows, columns]`, from the tensor's row `first` on.
    #[inline(always)]
    pub fn add(&self, first: usize, values: &mut [f32], columns: usize) -> Result<()> {
        let (Update { file, change, scale, runs }, end) = (self.update, first + values.len() / columns);
        for Run { from, to, rows } in runs.iter().filter(|run| run.to < end && run.to + run.rows > first) {
            let (start, count) = (first.max(*to), end.min(to + rows) - first.max(*to));
            let target = &mut values[(start - first) * columns..][..count * columns];
            let (Change::LowRank { up: tensor, .. } | Change::Whole(tensor)) = change;
            let length = row_length(tensor);
            let mut found = read_values(file, tensor, (from + start - to) * length, count * length)?;
            found.iter_mut().for_each(|value| *value *= scale);
            if matches!(change, Change::LowRank { .. }) {
                add_product(&found, length, &self.strips, target, columns);
            } else {
                self.rotation.into_iter().for_each(|group| rotate(&mut found, group));
                target.iter_mut().zip(found).for_each(|(value, added)| *value += added);
            }
        }
        Ok(())
    }
}

/// `target += up · down`. Each sum starts from zero and takes its terms in order, so the tiling changes no bit.
#[inline(always)]
fn add_product(up: &[f32], rank: usize, strips: &[[f32; STRIP]], target: &mut [f32], columns: usize) {
    // Separate Q, K and V factors that were fused leave two thirds of each row of `up` empty.
    let is_used = |term: &usize| up.iter().skip(*term).step_by(rank).any(|value| *value != 0.0);
    let Some((first, last)) = (0..rank).find(is_used).zip((0..rank).rfind(is_used)) else { return };
    let terms = last + 1 - first;
    let mut packed = vec![[0.0; ROWS]; (up.len() / rank).div_ceil(ROWS) * terms]; // [groups of rows, terms]
    for (row, values) in up.chunks(rank).enumerate() {
        let places = packed[row / ROWS * terms..].iter_mut();
        places.zip(&values[first..=last]).for_each(|(place, value)| place[row % ROWS] = *value);
    }
    for (strip, down) in strips.chunks(rank).enumerate() {
        for (up, target) in packed.chunks(terms).zip(target.chunks_mut(ROWS * columns)) {
            for (row, sums) in target.chunks_mut(columns).zip(&multiply(up, &down[first..=last])) {
                row[strip * STRIP..].iter_mut().zip(sums).for_each(|(value, sum)| *value += sum);
            }
        }
    }
}

#[inline(always)]
fn multiply(up: &[[f32; ROWS]], down: &[[f32; STRIP]]) -> [[f32; STRIP]; ROWS] {
    let mut sums = [[0.0; STRIP]; ROWS];
    for (up, down) in up.iter().zip(down) {
        for row in 0..ROWS {
            for column in 0..STRIP {
                sums[row][column] = up[row].mul_add(down[column], sums[row][column]);
            }
        }
    }
    sums
}
