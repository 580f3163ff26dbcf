//! Cases of sparse attention and its indexer.

use super::Rounding::Sums;
use super::Size::{Real, Small};
use super::{Case, Rounding, Size, Stage};
use crate::operations::{Gather, IndexKeys, IndexScores, Normalisation, Select, SparseAttention};
use crate::{Result, Tensor, random_values};

/// What the scores of a selection are like.
#[derive(Clone, Copy, Debug)]
enum Scores {
    Spread,
    /// A few values, of which the last to be chosen has many rivals.
    Tied,
    Equal,
    /// Negative, and apart only in their lowest bits.
    Close,
    /// Each beats all before it.
    Rising,
    /// Zeros of both signs, subnormal numbers, infinities and NaNs.
    Strange,
}

impl Scores {
    /// The bits of a score, given a random value within ±1.
    fn bits(self, index: usize, random: f32) -> u32 {
        const STRANGE: [u32; 8] = [0, 1 << 31, 1, 1 << 31 | 1, 0x7f80_0000, 0xff80_0000, 0x7fff_ffff, u32::MAX];
        match self {
            Self::Spread => (100.0 * random).to_bits(),
            Self::Tied => (3.0 * random).round().to_bits(),
            Self::Equal => 0,
            Self::Close => (-1.0f32).to_bits() + (700.0 * random.abs()) as u32,
            Self::Rising => (index as f32).to_bits(),
            Self::Strange => STRANGE[(1000.0 * random.abs()) as usize % STRANGE.len()],
        }
    }
}

pub(super) fn add(cases: &mut Vec<Case>) {
    cases.extend([keys([1, 128], Some((64, true))), keys([9, 22], Some((6, false))), keys([3, 16], None)]);

    for shape in [[1, 1], [1, 15], [2, 16], [5, 17], [9, 300], [33, 33], [1, 1100]] {
        cases.extend([scores(shape, [3, 22], Small), scores(shape, [12, 32], Small)]);
    }
    cases.extend([scores([2, 70], [32, 128], Small), scores([1, 40], [17, 144], Small)]);
    // More positions than a small GPU takes at once.
    cases.push(scores([1, 7300], [12, 32], Small));
    cases.extend([[1, 131_072], [16, 8192]].map(|shape| scores(shape, [32, 128], Real)));

    for kind in [Scores::Spread, Scores::Tied, Scores::Equal, Scores::Close, Scores::Rising, Scores::Strange] {
        cases.extend([select([3, 301], 12, kind, Small), select([2, 8193], 5000, kind, Small)]);
        cases.push(select([1, 1 << 20], 2048, kind, Real));
    }
    for (shape, chosen) in [([1, 1], 1), ([1, 12], 12), ([1, 13], 12), ([9, 20], 12), ([1, 4097], 1)] {
        cases.push(select(shape, chosen, Scores::Tied, Small));
    }
    cases.push(select([300, 5000], 2048, Scores::Spread, Real));

    for ([rows, positions], chosen, width) in [([1, 40], 12, 24), ([5, 900], 7, 21), ([2, 9], 3, 576)] {
        let name = format!("gather {chosen} of {positions} for {rows}, width {width}");
        cases.push(Case::new(name, Small, Rounding::Nothing, move |stage| {
            // Some lie beyond the source.
            let listed: Vec<u32> =
                (0..rows * chosen).map(|index| ((positions + 1 + index * 97) % (positions + 2)) as u32).collect();
            Ok(Gather {
                source: stage.input(positions, width, 2.0)?,
                positions: stage.words(chosen, &listed)?,
                output: stage.output(chosen, rows * width)?,
            })
        }));
    }

    // Below the number that is chosen, at it, across it and beyond it.
    for shape in [[1, 11], [1, 12], [1, 13], [7, 12], [20, 20], [9, 100]] {
        cases.push(attention(shape, 12, [4, 40, 32], Small));
    }
    cases.extend([attention([5, 700], 259, [3, 21, 13], Small), attention([3, 1541], 1540, [32, 144, 128], Small)]);
    cases.extend([[1, 32_768], [16, 8192]].map(|shape| attention(shape, 2048, [64, 576, 512], Real)));
}

/// `rotation` is the number of turned channels, and whether they are interleaved.
fn keys([rows, width]: [usize; 2], rotation: Option<(usize, bool)>) -> Case {
    Case::new(format!("index_keys [{rows}, {width}] {rotation:?}"), Small, Sums, move |stage| {
        let (weight, bias) = (stage.input(1, width, 2.0)?, Some(stage.input(1, width, 1.0)?));
        Ok(IndexKeys {
            input: stage.input(rows, width, 3.0)?,
            norm: Normalisation { weight, bias, epsilon: 1e-6 },
            angles: rotation.map(|(turned, _)| stage.input(rows, turned, 1.0)).transpose()?,
            interleaved: rotation.is_some_and(|(_, interleaved)| interleaved),
            output: stage.output(rows, width)?,
        })
    })
}

fn scores([rows, positions]: [usize; 2], [heads, width]: [usize; 2], size: Size) -> Case {
    Case::new(format!("index_scores {rows} on {positions}, {heads} heads of {width}"), size, Sums, move |stage| {
        Ok(IndexScores {
            query: stage.input(rows, heads * width, 2.0)?,
            weights: stage.input(rows, heads, 1.0)?,
            keys: stage.input(positions, width, 2.0)?,
            output: stage.output(rows, positions)?,
        })
    })
}

fn select([rows, positions]: [usize; 2], chosen: usize, kind: Scores, size: Size) -> Case {
    Case::new(format!("select {chosen} of {positions} for {rows}, {kind:?}"), size, Rounding::Nothing, move |stage| {
        let randoms = random_values(rows * positions, 1.0, stage.next_seed()).into_iter().enumerate();
        let scores: Vec<u32> = randoms.map(|(index, random)| kind.bits(index, random)).collect();
        Ok(Select { scores: stage.words(positions, &scores)?, output: stage.output_ids(rows, chosen)? })
    })
}

/// For each row a random position from each of `chosen` runs of those that it sees.
fn lists(stage: &mut Stage, [rows, positions]: [usize; 2], chosen: usize) -> Result<Tensor> {
    let randoms = random_values(rows * chosen, 1000.0, stage.next_seed()).into_iter().enumerate();
    let listed = randoms.map(|(index, random)| {
        let seen = positions - rows + index / chosen + 1;
        let [start, end] = [0, 1].map(|next| (index % chosen + next) * seen / chosen);
        if seen > chosen { (start + random.abs() as usize % (end - start)) as u32 } else { u32::MAX }
    });
    stage.words(chosen, &listed.collect::<Vec<_>>())
}

fn attention(shape: [usize; 2], chosen: usize, [heads, width, value_width]: [usize; 3], size: Size) -> Case {
    let [rows, positions] = shape;
    let name =
        format!("sparse_attention {rows} on {chosen} of {positions}, {heads} heads, widths {width} {value_width}");
    Case::new(name, size, Sums, move |stage| {
        Ok(SparseAttention {
            query: stage.input(rows, heads * width, 2.0)?,
            entries: stage.input(positions, width, 2.0)?,
            positions: lists(stage, shape, chosen)?,
            heads,
            scale: 1.5 / (width as f32).sqrt(),
            scratch: stage.scratch(rows.min(4) * chosen, width)?,
            output: stage.output(rows, heads * value_width)?,
        })
    })
}
