//! Token reduction: the middle blocks see each two neighbours in a line of the clip as one row, their mean.
//!
//! Shape letters: `S` rows of the sequence, `P` of the paired sequence, `C` rows of the clip in a chunk of whole lines,
//! and `Q` pairs in that.

use dipper_network::{Result, Stage};
use dipper_ops::Tensor;
use dipper_ops::operations::{Add, Clear, Duplicate, GatedAdd, Gates};

use super::{Sizes, Transformer};
use crate::Job;

/// About as many rows as keep a device busy.
const CHUNK_ROWS: usize = 1024;

/// Where the clip's lines lie. They end the sequence.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    /// The rows before them, which stay as they are.
    start: usize,
    count: usize,
    /// The rows of each.
    columns: usize,
}

impl Lines {
    pub fn of(job: &Job) -> Self {
        let ([_, frames, height, width], patch) = (job.video_shape(), job.geometry.patch);
        let (count, columns) = (frames * height / patch, width / patch);
        Self { start: job.packing.rows() - count * columns, count, columns }
    }

    /// The pairs in a line. An odd last column pairs with itself.
    fn pairs(self) -> usize {
        self.columns.div_ceil(2)
    }

    /// `P`
    pub fn paired_rows(self) -> usize {
        self.start + self.count * self.pairs()
    }

    fn in_chunk(self) -> usize {
        CHUNK_ROWS.div_ceil(self.columns).min(self.count)
    }

    /// The two rows of each pair in so many lines.
    fn members(self, lines: usize) -> impl Iterator<Item = [usize; 2]> {
        (0..lines * self.pairs()).map(move |pair| {
            let (line, column) = (pair / self.pairs(), 2 * (pair % self.pairs()));
            [column, (column + 1).min(self.columns - 1)].map(|column| line * self.columns + column)
        })
    }

    /// Each paired row's place, from each row's.
    fn positions(self, all: &[[f32; 3]]) -> impl Iterator<Item = [f32; 3]> {
        let (others, clip) = all.split_at(self.start);
        let mean = |[left, right]: [usize; 2]| [0, 1, 2].map(|axis| (clip[left][axis] + clip[right][axis]) / 2.0);
        others.iter().copied().chain(self.members(self.count).map(mean))
    }

    /// The tensors of a [`Pairing`], in its order.
    pub fn buffers(self, sizes: &Sizes) -> [[usize; 2]; 7] {
        let (rows, width) = (self.paired_rows(), sizes.block.width);
        let [singles, pairs] = [self.columns, self.pairs()].map(|each| self.in_chunk() * each);
        let angles = [rows, 6 * sizes.frequencies];
        [[rows, width], angles, [pairs, 1], [pairs, 1], [singles, 1], [singles, width], [pairs, width]]
    }
}

/// The paired sequence, and the way into it and back.
pub(super) struct Pairing {
    lines: Lines,
    /// `[P, width]`
    pub hidden: Tensor,
    /// `[P, 2n]`
    pub angles: Tensor,
    /// `[Q, 1]`: each pair's left row, and its right one.
    members: [Tensor; 2],
    /// `[C, 1]`: each row's pair.
    owners: Tensor,
    /// `[C, width]`
    ones: Tensor,
    /// `[Q, width]`
    sums: Tensor,
}

impl Pairing {
    pub fn new(stage: &mut Stage, Transformer { sizes, denoiser, .. }: &Transformer, job: &Job) -> Result<Self> {
        let lines = Lines::of(job);
        let [hidden, angles, left, right, owners, ones, sums] = lines.buffers(sizes).map(|shape| stage.allocate(shape));
        let (hidden, angles, members, owners, ones, sums) = (hidden?, angles?, [left?, right?], owners?, ones?, sums?);
        stage.write(angles, &denoiser.angles(lines.positions(&job.packing.positions)))?;
        for (side, tensor) in members.into_iter().enumerate() {
            let rows: Vec<_> = lines.members(lines.in_chunk()).map(|rows| rows[side] as u32).collect();
            stage.backend.write_words(tensor, &rows)?;
        }
        let owner = |row: usize| (row / lines.columns * lines.pairs() + row % lines.columns / 2) as u32;
        stage.backend.write_words(owners, &(0..owners.rows()).map(owner).collect::<Vec<_>>())?;
        stage.write(ones, &vec![1.0; ones.size()])?;
        Ok(Self { lines, hidden, angles, members, owners, ones, sums })
    }

    /// Fills the paired sequence from `whole` `[S, width]`, which must stay as it is until [`part`](Self::part).
    pub fn join(&self, stage: &mut Stage, whole: Tensor) -> Result<()> {
        let others = 0..self.lines.start;
        stage.record(Duplicate { input: whole.slice(others.clone()), output: self.hidden.slice(others) })?;
        for [rows, pairs] in self.chunks(whole) {
            stage.record(Clear { target: pairs })?;
            self.add_means(stage, rows, 1.0, pairs)?;
        }
        Ok(())
    }

    /// Adds to each of the clip's rows in `whole` the change of its pair. The other rows take their new values.
    pub fn part(&self, stage: &mut Stage, whole: Tensor) -> Result<()> {
        let others = 0..self.lines.start;
        stage.record(Duplicate { input: self.hidden.slice(others.clone()), output: whole.slice(others) })?;
        for [rows, pairs] in self.chunks(whole) {
            self.add_means(stage, rows, -1.0, pairs)?;
            stage.record(self.gather(pairs, self.owners, rows))?;
        }
        Ok(())
    }

    /// Each chunk's rows in `whole`, and its pairs.
    fn chunks(&self, whole: Tensor) -> impl Iterator<Item = [Tensor; 2]> {
        let lines = self.lines;
        (0..lines.count).step_by(lines.in_chunk()).map(move |first| {
            let end = lines.count.min(first + lines.in_chunk());
            let rows = |each: usize| lines.start + first * each..lines.start + end * each;
            [whole.slice(rows(lines.columns)), self.hidden.slice(rows(lines.pairs()))]
        })
    }

    /// `pairs += sign · (left + right) / 2`
    fn add_means(&self, stage: &mut Stage, rows: Tensor, sign: f32, pairs: Tensor) -> Result<()> {
        let sums = self.sums.slice(0..pairs.rows());
        stage.record(Clear { target: sums })?;
        self.members.into_iter().try_for_each(|side| stage.record(self.gather(rows, side, sums)))?;
        stage.record(Add { input: sums, scale: sign / 2.0, target: pairs })
    }

    /// `target[t] += table[choices[t]]`, as a gated sum of ones, which every back end has.
    fn gather(&self, table: Tensor, choices: Tensor, target: Tensor) -> GatedAdd {
        let rows = 0..target.rows();
        GatedAdd {
            input: self.ones.slice(rows.clone()),
            gates: Gates { table, choices: Some(choices.slice(rows)) },
            target,
        }
    }
}
