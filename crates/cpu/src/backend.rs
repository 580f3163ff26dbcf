//! The [`Backend`] that computes on the host's processor.

use std::time::Instant;

use dipper_ops::{Backend, Counters, Device, Matrix, Operation, Options, Result, Store, Tensor, Weights};

use crate::Instructions;
use crate::instructions::with_simd;
use crate::memory::{SHARED_BYTES, Scratch, THREAD_BYTES};
use crate::operations::Context;
use crate::pool::Pool;
use crate::product::Queue;

/// The threads to use unless the user says otherwise: one for each processor that this process may run on.
pub fn default_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The most memory that a [`Cpu`] takes besides its buffers and weights.
///
/// It holds for any number of rows and positions, and for matrices of up to 200,000 columns.
pub fn scratch_bytes(threads: usize) -> usize {
    SHARED_BYTES + Queue::BYTES + threads.max(1) * THREAD_BYTES
}

/// The CPU back end. An operation is done when [`run`](Backend::run) returns.
pub struct Cpu {
    device: Device,
    options: Options,
    instructions: Instructions,
    store: Store,
    pool: Pool,
    shared: Scratch,
    queue: Queue,
}

impl Cpu {
    /// Opens the back end with the fastest instructions. `threads` counts the caller's thread.
    pub fn new(options: Options, threads: usize) -> Result<Self> {
        Self::with_instructions(options, threads, Instructions::best())
    }

    /// Opens the back end with the given instructions.
    pub fn with_instructions(options: Options, threads: usize, instructions: Instructions) -> Result<Self> {
        let pool = Pool::new(threads)?;
        let plural = if pool.threads() == 1 { "" } else { "s" };
        let device = Device::host(format!("{instructions}, {} thread{plural}", pool.threads()));
        let (store, shared, queue) = (Store::default(), Scratch::new(SHARED_BYTES), Queue::default());
        Ok(Self { device, options, instructions, store, pool, shared, queue })
    }

    fn compute_and_count(&mut self, operation: &Operation) {
        let start = self.options.profile.then(Instant::now);
        self.compute(operation);
        self.store.counters.count(operation);
        if let Some(start) = start {
            self.store.counters.add_time(operation.name(), start.elapsed().as_secs_f64());
        }
    }

    fn compute(&mut self, operation: &Operation) {
        let Self { options, instructions, store, pool, shared, queue, .. } = self;
        if !options.is_plain(operation) {
            let arithmetic = options.arithmetic;
            with_simd!(instructions, simd => Context { simd, arithmetic, store, pool, shared, queue }.run(operation));
        } else if let Some(parts) = operation.parts() {
            return parts.iter().for_each(|part| self.compute(part));
        } else {
            operation.reference(store);
        }
        self.store.counters.launches += 1;
    }
}

impl Backend for Cpu {
    fn device(&self) -> &Device {
        &self.device
    }

    fn allocate(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        self.store.allocate(rows, width)
    }

    fn free(&mut self, tensor: Tensor) {
        self.store.free(tensor);
    }

    fn load(&mut self, matrices: &[Matrix]) -> Result<Weights> {
        self.store.load(matrices)
    }

    fn replace(&mut self, weights: Weights, matrices: &[Matrix]) -> Result<()> {
        self.store.replace(weights, matrices)
    }

    fn unload(&mut self, weights: Weights) {
        self.store.unload(weights);
    }

    fn write_words(&mut self, tensor: Tensor, words: &[u32]) -> Result<()> {
        self.store.write_words(tensor, words)
    }

    fn run(&mut self, operation: &Operation) -> Result<()> {
        operation.check()?;
        match operation {
            // Fusing these would gain little here, and a profile says more with attention and products apart.
            Operation::Convolution(_) | Operation::FeedForward(_) | Operation::SelfAttention(_) => {
                operation.parts().iter().flatten().for_each(|part| self.compute_and_count(part));
            }
            _ => self.compute_and_count(operation),
        }
        Ok(())
    }

    fn read_words(&mut self, tensor: Tensor, words: &mut [u32]) -> Result<()> {
        self.store.read_words(tensor, words)
    }

    fn counters(&mut self) -> &mut Counters {
        &mut self.store.counters
    }
}
