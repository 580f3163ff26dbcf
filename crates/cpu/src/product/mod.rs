//! Matrix products, for every operation that has one.
//!
//! Tokens that meet the same matrix form a job. Jobs are taken in batches whose inputs fit in the shared scratch. First
//! the threads prepare the inputs in the form that each job's [`Kernel`] reads. Then they share out the panels of 16
//! rows, and multiply each by all of its job's tokens, so that weights come from memory once for each job.
//!
//! One float matrix that meets many tokens has a scheme of its own, in [`blocked`], and so have 8-bit codes with
//! a scale for each row, in [`strips`].

mod blocked;
mod direct;
mod float;
mod integer;
mod kernel;
pub mod outer;
mod packed;
pub mod strips;

use std::ops::Range;

use dipper_ops::operations::{Activation, Epilogue};
use dipper_ops::{Matrix, PANEL};
use kernel::Kernel;

use crate::memory::{Disjoint, SHARED_BYTES, Scratch, carve};
use crate::operations::Context;
use crate::simd::{Lanes, Simd, vectorised};

/// The most tokens in a job. Weights are then read so seldom that more would gain nothing.
const JOB_TOKENS: usize = 264;
/// The most vectors of sums that a thread collects before it writes them out.
const RUN_SUMS: usize = 4 * JOB_TOKENS;
/// The most jobs in a batch.
const BATCH_JOBS: usize = 256;
/// The most tokens that are sorted into jobs at once.
const QUEUE_TOKENS: usize = 1 << 16;

/// `output[t] = matrices[m] · input[t / repeats]` for tokens `t`, each with a matrix `m` of its own.
pub struct Product<'a> {
    /// Alike in shape and format.
    pub matrices: &'a [Matrix],
    /// A second stack like the first, and what joins the two products.
    pub up: Option<(&'a [Matrix], Activation)>,
    /// Rows of `input_stride` values, which start with the matrices' columns.
    pub input: &'a [f32],
    pub input_stride: usize,
    /// How many tokens read each row of the input.
    pub repeats: usize,
    pub epilogue: Epilogue,
    /// Added to each token's output after the epilogue.
    pub bias: Option<&'a [f32]>,
    /// The distance between the tokens' outputs.
    pub output_stride: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Token {
    matrix: usize,
    index: usize,
}

struct Job {
    /// A range of the queue's tokens, which have one matrix.
    tokens: Range<usize>,
    kernel: Kernel,
    /// Where the prepared input lies in the shared scratch.
    input: Range<usize>,
}

/// The lists in which products are planned, kept so that no call allocates.
pub struct Queue {
    tokens: Vec<Token>,
    jobs: Vec<Job>,
}

impl Queue {
    pub const BYTES: usize = QUEUE_TOKENS * size_of::<Token>() + BATCH_JOBS * size_of::<Job>();
}

impl Default for Queue {
    fn default() -> Self {
        Self { tokens: Vec::with_capacity(QUEUE_TOKENS), jobs: Vec::with_capacity(BATCH_JOBS) }
    }
}

impl<'a> Product<'a> {
    /// A product whose input and output have no gaps, and which stores its sums.
    pub fn new(matrices: &'a [Matrix], input: &'a [f32]) -> Self {
        let (input_stride, output_stride) = (matrices[0].columns(), matrices[0].rows());
        let epilogue = Epilogue::Store;
        Self { matrices, up: None, input, input_stride, repeats: 1, epilogue, bias: None, output_stride }
    }

    /// Computes every token with the first matrix.
    pub fn run_all<S: Simd>(&self, context: &mut Context<S>, output: &mut [f32]) {
        if self.repeats == 1 && blocked::suits(&self.matrices[0], context.arithmetic, output.len() / self.output_stride)
        {
            blocked::run(self, context, output);
        } else {
            self.run(context, output, |_| 0);
        }
    }

    /// Computes the tokens for which `matrix_of` names one of the matrices, and leaves the other outputs as they are.
    pub fn run<S: Simd>(&self, context: &mut Context<S>, output: &mut [f32], matrix_of: impl Fn(usize) -> usize) {
        assert!(self.output_stride >= self.matrices[0].rows());
        let count = output.len() / self.output_stride;
        for first in (0..count).step_by(QUEUE_TOKENS) {
            let tokens =
                (first..count.min(first + QUEUE_TOKENS)).map(|index| Token { matrix: matrix_of(index), index });
            context.queue.tokens.clear();
            context.queue.tokens.extend(tokens.filter(|token| token.matrix < self.matrices.len()));
            context.queue.tokens.sort_unstable();
            let mut done = 0;
            while done < context.queue.tokens.len() {
                done = self.plan_batch(context, done);
                self.run_batch(context, output);
            }
        }
    }

    /// Makes jobs of the queue's tokens from `next` on, until the batch is full. Returns the first token left over.
    fn plan_batch<S: Simd>(&self, context: &mut Context<S>, mut next: usize) -> usize {
        const ROOM: usize = SHARED_BYTES / size_of::<f32>();
        let (Queue { tokens, jobs }, like) = (&mut *context.queue, &self.matrices[0]);
        let mut used = 0;
        jobs.clear();
        while next < tokens.len() && jobs.len() < BATCH_JOBS {
            let waiting = tokens[next..].partition_point(|token| token.matrix == tokens[next].matrix);
            let kernel = Kernel::choose(like, context.arithmetic, waiting);
            let (tile, size) = (kernel.tile::<S>(), kernel.token_size::<S>(like.columns()));
            // Jobs of about one size and of whole tiles, since a small job would read the weights for little.
            let most = (JOB_TOKENS.min(ROOM / size) / tile).max(1) * tile;
            let count = waiting.div_ceil(waiting.div_ceil(most)).next_multiple_of(tile).min(waiting);
            let end = used + count * size;
            if end > ROOM && !jobs.is_empty() {
                break;
            }
            jobs.push(Job { tokens: next..next + count, kernel, input: used..end });
            (next, used) = (next + count, end.next_multiple_of(PANEL));
        }
        next
    }

    fn run_batch<S: Simd>(&self, context: &mut Context<S>, output: &mut [f32]) {
        let (simd, Queue { tokens, jobs }, like) = (context.simd, &*context.queue, &self.matrices[0]);
        let count: usize = jobs.iter().map(|job| job.tokens.len()).sum();
        let prepared = context.shared.take(jobs.last().map_or(0, |job| job.input.end));

        let parts = Disjoint::new(prepared);
        let tiles = jobs.iter().map(|job| job.tokens.len().div_ceil(job.kernel.tile::<S>())).max().unwrap_or(0);
        context.pool.spread(jobs.len() * tiles, 2 * count * like.columns(), &|range, _| {
            for item in range {
                let job = &jobs[item / tiles];
                let (tile, size) = (job.kernel.tile::<S>(), job.kernel.token_size::<S>(like.columns()));
                let Some(tokens) = tokens[job.tokens.clone()].chunks(tile).nth(item % tiles) else { continue };
                // SAFETY: jobs have their own parts of the scratch, and each tile of a job is one item.
                let part = unsafe { parts.part(job.input.start + item % tiles * tile * size, tokens.len() * size) };
                for (place, token) in tokens.iter().enumerate() {
                    let input = &self.input[token.index / self.repeats * self.input_stride..][..like.columns()];
                    job.kernel.prepare(simd, input, place, tokens.len(), part);
                }
            }
        });

        let (output, panels) = (Disjoint::new(output), like.rows().div_ceil(PANEL));
        // Reading a byte takes about as long as eight multiplications.
        let cost = jobs.len() * like.codes().len() + count * like.rows() * like.columns() / 8;
        context.pool.spread(jobs.len() * panels, cost << usize::from(self.up.is_some()), &|range, scratch| {
            for (index, job) in jobs.iter().enumerate().take(range.end.div_ceil(panels)).skip(range.start / panels) {
                let panels = range.start.saturating_sub(index * panels)..panels.min(range.end - index * panels);
                let (tokens, input) = (&tokens[job.tokens.clone()], &prepared[job.input.clone()]);
                // SAFETY: a token is in one job only, and each panel of a job is one item.
                unsafe { self.run_panels(simd, job.kernel, tokens, input, panels, scratch, &output) };
            }
        });
    }

    /// Computes some panels for the tokens of one job.
    ///
    /// # Safety
    ///
    /// No other thread may use these tokens' outputs for these panels.
    #[allow(clippy::too_many_arguments, reason = "they are the parts of one task")]
    unsafe fn run_panels<S: Simd>(
        &self,
        simd: S,
        kernel: Kernel,
        tokens: &[Token],
        input: &[f32],
        panels: Range<usize>,
        scratch: &mut Scratch,
        output: &Disjoint<f32>,
    ) {
        let matrix = &self.matrices[tokens[0].matrix];
        // With few tokens the sums of many panels are kept, so that gate and up are each read in long runs.
        let run = (RUN_SUMS / tokens.len()).min(panels.len());
        let room = &mut scratch.take::<Lanes>(2 * RUN_SUMS + kernel.room(matrix, tokens.len()));
        let (sums, up_sums) = (carve(room, RUN_SUMS), carve(room, RUN_SUMS));
        for first in panels.clone().step_by(run) {
            let panels = first..panels.end.min(first + run);
            let mut multiply = |matrix, sums: &mut [Lanes]| {
                for (panel, sums) in panels.clone().zip(sums.chunks_exact_mut(tokens.len())) {
                    kernel.multiply(simd, matrix, panel, input, room, sums);
                }
            };
            let sums = &mut sums[..panels.len() * tokens.len()]; // [panels, tokens]
            multiply(matrix, sums);
            if let Some((up, _)) = self.up {
                multiply(&up[tokens[0].matrix], up_sums);
            }
            // SAFETY: the caller gives these outputs to this thread.
            unsafe { self.finish(simd, tokens.iter().map(|token| token.index), panels, sums, up_sums, output) };
        }
    }

    /// Turns `sums` and `up_sums` `[panels, tokens]` into outputs.
    ///
    /// # Safety
    ///
    /// No other thread may use these tokens' outputs for these panels.
    unsafe fn finish<S: Simd>(
        &self,
        simd: S,
        tokens: impl ExactSizeIterator<Item = usize>,
        panels: Range<usize>,
        sums: &mut [Lanes],
        up_sums: &[Lanes],
        output: &Disjoint<f32>,
    ) {
        if let Some((_, activation)) = self.up {
            vectorised!(simd, activation.apply(sums.as_flattened_mut(), up_sums.as_flattened()));
        }
        let (count, rows) = (tokens.len(), panels.start * PANEL..self.matrices[0].rows().min(panels.end * PANEL));
        vectorised!(simd, {
            for (place, token) in tokens.enumerate() {
                // SAFETY: the caller gives these outputs to this thread.
                let output = unsafe { output.part(token * self.output_stride + rows.start, rows.len()) };
                write_row(self.epilogue, &sums[place..], count, output);
                if let Some(bias) = self.bias {
                    add_bias_row(&bias[rows.clone()], output);
                }
            }
        });
    }
}

#[inline(always)]
pub fn add_bias_row(bias: &[f32], row: &mut [f32]) {
    for (value, bias) in row.iter_mut().zip(bias) {
        *value += bias;
    }
}

/// Puts every `stride`-th vector of `sums` into `output`.
#[inline(always)]
fn write_row(epilogue: Epilogue, sums: &[Lanes], stride: usize, output: &mut [f32]) {
    let (whole, rest) = output.as_chunks_mut::<PANEL>();
    for (panel, output) in whole.iter_mut().enumerate() {
        let (sums, mut values) = (sums[panel * stride], *output);
        for lane in 0..PANEL {
            epilogue.apply(sums[lane], &mut values[lane]);
        }
        *output = values;
    }
    for (lane, output) in rest.iter_mut().enumerate() {
        epilogue.apply(sums[whole.len() * stride][lane], output);
    }
}
