//! The indexer of sparse attention: its cache, its scores, and the choice of the best positions.
//!
//! Rows are causal throughout: of `S` positions the last `T` are this step's, and row `t` sees those up to `S − T + t`.

use super::{Definition, ModulatedNorm, Normalisation, Operation, Rotate};
use crate::math::with_fma;
use crate::{Store, Tensor};

/// Makes the entries of an indexer's cache: normalises each key, and turns its leading channels.
#[derive(Clone, Copy, Debug)]
pub struct IndexKeys {
    /// `[T, d]`
    pub input: Tensor,
    /// How each key is normalised.
    pub norm: Normalisation,
    /// `[T, 2n]`, as [`Rotate`] takes them. Without them nothing is turned.
    pub angles: Option<Tensor>,
    /// See [`Rotate::interleaved`].
    pub interleaved: bool,
    /// `[T, d]`
    pub output: Tensor,
}

impl IndexKeys {
    /// The operations that it stands for.
    pub fn parts(&self) -> impl Iterator<Item = Operation> + use<> {
        let &Self { input, norm, angles, interleaved, output } = self;
        let turn = |angles| Rotate { angles, head_width: output.width(), first: 0, interleaved, target: output }.into();
        [Some(ModulatedNorm { input, norm, modulation: None, output }.into()), angles.map(turn)].into_iter().flatten()
    }
}

impl Definition for IndexKeys {
    fn fits(&self) -> bool {
        self.parts().all(|part| part.definition().fits())
    }

    fn reference(&self, store: &Store) {
        self.parts().for_each(|part| part.reference(store));
    }
}

/// `output[t, s] = Σₕ weights[t, h] · max(0, query[t, h] · keys[s])`, or 0 where row `t` does not see position `s`.
///
/// Both sums are plain chains of fused multiply-adds, channel after channel and head after head. They are short, and a
/// lane or a thread can then own a whole one.
#[derive(Clone, Copy, Debug)]
pub struct IndexScores {
    /// `[T, H · d]`
    pub query: Tensor,
    /// `[T, H]`
    pub weights: Tensor,
    /// `[S, d]`
    pub keys: Tensor,
    /// `[T, S]`
    pub output: Tensor,
}

impl IndexScores {
    /// The number of positions that a row sees.
    pub fn positions_seen(&self, row: usize) -> usize {
        self.keys.rows() - self.query.rows() + row + 1
    }
}

impl Definition for IndexScores {
    fn fits(&self) -> bool {
        let ([rows, heads], [positions, width]) = (self.weights.shape(), self.keys.shape());
        heads * width > 0
            && (1..=positions).contains(&rows)
            && self.query.shape() == [rows, heads * width]
            && self.output.shape() == [rows, positions]
    }

    fn reference(&self, store: &Store) {
        let [query, weights, keys] = [self.query, self.weights, self.keys].map(|tensor| store.get::<f32>(tensor));
        let (mut output, [positions, width]) = (store.get_mut::<f32>(self.output), self.keys.shape());
        output.fill(0.0);
        let rows = query.chunks(self.query.width()).zip(weights.chunks(self.weights.width()));
        for (row, ((query, weights), scores)) in rows.zip(output.chunks_mut(positions)).enumerate() {
            for (key, score) in keys.chunks(width).zip(scores).take(self.positions_seen(row)) {
                with_fma(
                    #[inline(always)]
                    || {
                        for (head, weight) in query.chunks(width).zip(weights) {
                            let mut product = 0.0;
                            for (query, key) in head.iter().zip(key) {
                                product = query.mul_add(*key, product);
                            }
                            *score = weight.mul_add(product.max(0.0), *score);
                        }
                    },
                );
            }
        }
    }
}

/// Lists, in ascending order, the `k` positions that score highest among those that a row sees, which are `k` or more.
///
/// Of equal scores the earlier position wins. Scores are ordered as by [`f32::total_cmp`], so that any bits give a
/// full list.
#[derive(Clone, Copy, Debug)]
pub struct Select {
    /// `[T, S]`
    pub scores: Tensor,
    /// `[T, k]` of `u32`.
    pub output: Tensor,
}

impl Select {
    /// The number of positions that a row sees.
    pub fn positions_seen(&self, row: usize) -> usize {
        self.scores.width() - self.scores.rows() + row + 1
    }
}

impl Definition for Select {
    fn fits(&self) -> bool {
        let [rows, positions] = self.scores.shape();
        (1..=positions).contains(&rows)
            && positions < 1 << 31
            && self.output.rows() == rows
            && (1..=self.positions_seen(0)).contains(&self.output.width())
    }

    fn reference(&self, store: &Store) {
        let (scores, mut output) = (store.get::<f32>(self.scores), store.get_mut::<u32>(self.output));
        let rows = scores.chunks(self.scores.width()).zip(output.chunks_mut(self.output.width()));
        for (row, (scores, chosen)) in rows.enumerate() {
            let mut positions: Vec<u32> = (0..self.positions_seen(row) as u32).collect();
            positions.sort_by(|left, right| scores[*right as usize].total_cmp(&scores[*left as usize]));
            chosen.copy_from_slice(&positions[..chosen.len()]);
            chosen.sort_unstable();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Backend, Reference};

    fn tensor(backend: &mut dyn Backend, width: usize, values: &[f32]) -> Tensor {
        let tensor = backend.allocate(values.len() / width, width).unwrap();
        backend.write(tensor, values).map(|()| tensor).unwrap()
    }

    #[test]
    fn scores_weigh_each_head_after_its_relu_and_are_causal() {
        let backend: &mut dyn Backend = &mut Reference::default();
        let scores = IndexScores {
            query: tensor(backend, 2, &[1.0, -1.0, 2.0, -2.0]),
            weights: tensor(backend, 2, &[1.0, 10.0, -1.0, 100.0]),
            keys: tensor(backend, 1, &[3.0, -5.0, 7.0]),
            output: tensor(backend, 3, &[f32::NAN; 6]),
        };
        backend.record(scores).unwrap();
        assert_eq!(backend.fetch(scores.output).unwrap(), [3.0, 50.0, 0.0, -6.0, 1000.0, -14.0]);
    }

    #[test]
    fn ties_go_to_the_earlier_position_and_later_rows_are_not_seen() {
        let backend: &mut dyn Backend = &mut Reference::default();
        let scores = tensor(backend, 6, &[1.0, -2.0, 1.0, 1.0, 4.0, 9.0, 1.0, -2.0, 1.0, 1.0, 4.0, 9.0]);
        let (output, mut chosen) = (backend.allocate(2, 3).unwrap(), [0; 6]);
        backend.record(Select { scores, output }).unwrap();
        backend.read_words(output, &mut chosen).unwrap();
        assert_eq!(chosen, [0, 2, 4, 0, 4, 5]);
    }
}
