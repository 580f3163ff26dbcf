//! Sets a case's tensors up on a back end, between guards, and reads its results.

use bytes::Bytes;

use super::Outcome;
use crate::{Backend, Format, GROUP, Matrix, Result, Tensor, Weights, random_values};

/// A NaN that no computation produces.
const GUARD: u32 = 0x7fc5_a5a5;

/// How a result is compared with the reference's.
#[derive(Clone, Copy, PartialEq)]
enum Judging {
    Whole,
    ByRow,
    Ids,
}

/// A case's tensors and weights on one back end. They are freed with it.
pub(super) struct Stage<'a> {
    pub backend: &'a mut dyn Backend,
    /// Whether only shapes matter, so that the bulk of the values need not be made.
    pub is_hollow: bool,
    seed: u64,
    buffers: Vec<Tensor>,
    stacks: Vec<Weights>,
    /// The buffers to compare, guards included, and how.
    watched: Vec<(Tensor, Judging)>,
}

/// A result as it was read, guards included.
pub(super) struct Watched {
    words: Vec<u32>,
    width: usize,
    judging: Judging,
}

impl Watched {
    pub fn compare(&self, actual: &Self, tolerance: f32) -> Outcome {
        let inner = self.width..self.words.len() - self.width;
        let guarded = actual.words[..inner.start].iter().chain(&actual.words[inner.end..]).all(|word| *word == GUARD);
        if !guarded || (self.judging == Judging::Ids && self.words != actual.words) {
            return Outcome { largest_error: f32::INFINITY, mean_error: f32::INFINITY, tolerance };
        }
        if self.judging == Judging::Ids {
            return Outcome { tolerance, ..Outcome::default() };
        }
        let size = if self.judging == Judging::ByRow { self.width } else { inner.len().max(1) };
        let [expected, actual] =
            [self, actual].map(|result| bytemuck::cast_slice(&result.words[inner.clone()]).chunks(size));
        let outcomes = expected.zip(actual).map(|(expected, actual)| Outcome::compare(expected, actual, tolerance));
        outcomes.fold(Outcome::default(), Outcome::worst)
    }
}

impl<'a> Stage<'a> {
    pub fn new(backend: &'a mut dyn Backend) -> Self {
        Self { backend, is_hollow: false, seed: 0, buffers: Vec::new(), stacks: Vec::new(), watched: Vec::new() }
    }

    pub fn next_seed(&mut self) -> u64 {
        self.seed += 1;
        self.seed
    }

    /// A tensor of the given words, with a guard row on either side.
    pub fn words(&mut self, width: usize, words: &[u32]) -> Result<Tensor> {
        self.filled(words.len() / width, width, || words.to_vec())
    }

    fn filled(&mut self, rows: usize, width: usize, words: impl FnOnce() -> Vec<u32>) -> Result<Tensor> {
        let buffer = self.backend.allocate(rows + 2, width)?;
        self.buffers.push(buffer);
        if !self.is_hollow {
            let guard = vec![GUARD; width];
            self.backend.write_words(buffer, &[&guard[..], &words(), &guard].concat())?;
        }
        Ok(buffer.slice(1..rows + 1))
    }

    /// An input within ±`limit`.
    pub fn input(&mut self, rows: usize, width: usize, limit: f32) -> Result<Tensor> {
        let seed = self.next_seed();
        self.filled(rows, width, || random_values(rows * width, limit, seed).into_iter().map(f32::to_bits).collect())
    }

    /// An input that loses nothing when it is rounded to 8 bits in groups, so that such kernels face a tight tolerance.
    pub fn input_on_grid(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        let mut values = random_values(rows * width, 127.0, self.next_seed());
        for (index, group) in values.chunks_mut(width).flat_map(|row| row.chunks_mut(GROUP)).enumerate() {
            group[index % group.len()] = if index % 2 == 0 { 127.0 } else { -127.0 };
            group.iter_mut().for_each(|value| *value = value.round() / (32 << (index % 3)) as f32);
        }
        self.words(width, bytemuck::cast_slice(&values))
    }

    /// Room that the operation may use. It starts as NaN.
    pub fn scratch(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        self.filled(rows, width, || vec![GUARD; rows * width])
    }

    /// A result, which starts as NaN.
    pub fn output(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        self.scratch(rows, width).inspect(|_| self.watch_latest(Judging::Whole))
    }

    /// A result whose rows are each judged by their own largest value.
    pub fn output_by_row(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        self.scratch(rows, width).inspect(|_| self.watch_latest(Judging::ByRow))
    }

    /// A result that holds ids or codes, or whose very bits count.
    pub fn output_ids(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        self.scratch(rows, width).inspect(|_| self.watch_latest(Judging::Ids))
    }

    /// An input within ±`limit` that is also a result.
    pub fn updated(&mut self, rows: usize, width: usize, limit: f32) -> Result<Tensor> {
        self.input(rows, width, limit).inspect(|_| self.watch_latest(Judging::Whole))
    }

    fn watch_latest(&mut self, judging: Judging) {
        self.watched.extend(self.buffers.last().map(|buffer| (*buffer, judging)));
    }

    /// A stack of random matrices.
    pub fn weights(&mut self, format: Format, count: usize, rows: usize, columns: usize) -> Result<Weights> {
        if self.is_hollow {
            let like = Weights { id: 0, format, count, rows, columns };
            return self.backend.reserve(like).inspect(|weights| self.stacks.push(*weights));
        }
        let matrices = (0..count).map(|_| Matrix::random(format, rows, columns, self.next_seed()));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        self.load(&matrices)
    }

    /// A random matrix whose bytes start `offset` bytes into a page, as a tensor does in a mapped file.
    pub fn shifted_weights(&mut self, format: Format, rows: usize, columns: usize, offset: usize) -> Result<Weights> {
        let matrix = Matrix::random(format, rows, columns, self.next_seed())?;
        let mut pages = crate::Pages::new(offset + format.bytes(rows, columns))?;
        pages[offset..].copy_from_slice(&[matrix.codes().as_ref(), matrix.scales()].concat());
        let bytes: Bytes = pages.freeze().slice(offset..);
        self.load(&[Matrix::from_joined(format, rows, columns, bytes)?])
    }

    pub fn load(&mut self, matrices: &[Matrix]) -> Result<Weights> {
        self.backend.load(matrices).inspect(|weights| self.stacks.push(*weights))
    }

    pub fn results(&mut self) -> Result<Vec<Watched>> {
        let read = |&(buffer, judging): &(Tensor, Judging)| {
            let mut words = vec![0; buffer.size()];
            self.backend.read_words(buffer, &mut words)?;
            Ok(Watched { words, width: buffer.width(), judging })
        };
        self.watched.iter().map(read).collect()
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        self.buffers.drain(..).for_each(|buffer| self.backend.free(buffer));
        self.stacks.drain(..).for_each(|weights| self.backend.unload(weights));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overwritten_guard_or_another_id_fails() {
        let watched = |words: [u32; 3]| Watched { words: words.to_vec(), width: 1, judging: Judging::Ids };
        let expected = watched([GUARD, 7, GUARD]);
        assert!(expected.compare(&watched([GUARD, 7, GUARD]), 1.0).passed());
        assert!(!expected.compare(&watched([GUARD, 8, GUARD]), 1.0).passed());
        assert!(!Watched { judging: Judging::Whole, ..expected }.compare(&watched([GUARD, 7, 0]), 1.0).passed());
    }
}
