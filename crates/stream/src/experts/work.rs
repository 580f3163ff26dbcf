//! The operations that a layer's experts run in, on the layer's own device or on the CPU beside it.

use std::time::Instant;

use dipper_ops::operations::{Activation, Experts};
use dipper_ops::{Backend, Matrix, Tensor, Weights};

use super::split::Timing;
use super::{Expert, Key};
use crate::Result;

/// A layer's arguments to [`Experts`], but for the weights.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// `[T, width]`
    pub input: Tensor,
    /// `[T, k]`
    pub choices: Tensor,
    /// `[T, k]`: room for the choices under other numbers.
    pub renumbered: Tensor,
    /// How gate and up are joined.
    pub activation: Activation,
    /// `[T · k, inner]`
    pub scratch: Tensor,
    /// `[T · k, width]`
    pub output: Tensor,
}

impl Work {
    /// The operation for stacks that hold the experts from `first` on.
    pub fn on(&self, first: usize, [gate, up, down]: [Weights; 3]) -> Experts {
        let Self { input, choices, activation, scratch, output, .. } = *self;
        Experts { input, choices, first, gate, up, down, activation, scratch, output }
    }

    /// Runs one expert on a device that reads it where it lies.
    pub(super) fn run_alone(&self, key: Key, expert: &Expert, backend: &mut dyn Backend) -> Result<()> {
        self.run_stacks(key.expert, expert.each_ref().map(std::slice::from_ref), backend)
    }

    /// Runs several there in one operation. `choices` are the values of [`Self::choices`].
    pub(super) fn run_together(&self, experts: &[(Key, Expert)], choices: &[u32], cpu: &mut dyn Backend) -> Result<()> {
        let places: Vec<u32> = choices.iter().map(|choice| place(experts, *choice).unwrap_or(u32::MAX)).collect();
        cpu.write_words(self.renumbered, &places)?;
        let stack = |part: usize| experts.iter().map(|(_, expert)| expert[part].clone()).collect::<Vec<_>>();
        Self { choices: self.renumbered, ..*self }.run_stacks(0, [&stack(0), &stack(1), &stack(2)], cpu)
    }

    fn run_stacks(&self, first: usize, stacks: [&[Matrix]; 3], backend: &mut dyn Backend) -> Result<()> {
        let [gate, up, down] = stacks.map(|stack| backend.load(stack));
        let stacks = [gate?, up?, down?];
        let outcome = backend.record(self.on(first, stacks));
        stacks.into_iter().for_each(|weights| backend.unload(weights));
        Ok(outcome?)
    }
}

/// Where the chosen expert is among some that are in the order of their ids.
fn place(experts: &[(Key, Expert)], choice: u32) -> Option<u32> {
    experts.binary_search_by_key(&(choice as usize), |(key, _)| key.expert).ok().map(|place| place as u32)
}

/// The CPU's share of a layer that runs on the GPU.
pub(super) struct Share {
    /// In the order of their ids.
    pub experts: Vec<(Key, Expert)>,
    /// The values of [`Work::input`].
    pub input: Vec<u32>,
    /// The number of the other experts in RAM, and when their copies started.
    pub copies: usize,
    pub started: Instant,
}

/// Computes shares, in buffers that it keeps.
#[derive(Default)]
pub(super) struct Helper {
    buffers: [Option<Tensor>; 4],
    results: Vec<u32>,
}

impl Helper {
    /// Computes a share while the GPU and the link work on the rest, and puts its results among theirs.
    pub fn run(
        &mut self,
        share: Share,
        work: &Work,
        choices: &[u32],
        [gpu, cpu]: [&mut dyn Backend; 2],
    ) -> Result<Timing> {
        gpu.flush()?;
        let now = || share.started.elapsed().as_secs_f64();
        let cpu_start = now();
        let [input, renumbered, scratch, output] =
            self.like([work.input, work.choices, work.scratch, work.output], cpu)?;
        cpu.write_words(input, &share.input)?;
        Work { input, renumbered, scratch, output, ..*work }.run_together(&share.experts, choices, cpu)?;
        let cpu_end = now();
        gpu.finish_copies()?;
        let end = now();

        let pairs: Vec<usize> =
            (0..choices.len()).filter(|pair| place(&share.experts, choices[*pair]).is_some()).collect();
        for run in pairs.chunk_by(|pair, next| pair + 1 == *next) {
            let rows = run[0]..run[0] + run.len();
            self.results.resize(run.len() * output.width(), 0);
            cpu.read_words(output.slice(rows.clone()), &mut self.results)?;
            gpu.write_words(work.output.slice(rows), &self.results)?;
        }
        Ok(Timing { copies: share.copies, pairs: pairs.len(), cpu_start, cpu_end, end })
    }

    /// Tensors of the same shapes on the CPU.
    fn like(&mut self, mut tensors: [Tensor; 4], cpu: &mut dyn Backend) -> Result<[Tensor; 4]> {
        for (tensor, buffer) in tensors.iter_mut().zip(&mut self.buffers) {
            let [rows, width] = tensor.shape();
            buffer.take_if(|buffer| buffer.size() < tensor.size()).into_iter().for_each(|small| cpu.free(small));
            *tensor = match buffer {
                Some(buffer) => buffer.view(rows, width),
                None => *buffer.insert(cpu.allocate(rows, width)?),
            };
        }
        Ok(tensors)
    }
}
