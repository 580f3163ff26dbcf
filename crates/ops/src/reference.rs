//! The back end that runs the plain references: one thread, no SIMD, slow and right.

use crate::{Backend, Counters, Device, Format, Matrix, Operation, Result, Store, Tensor, Weights};

/// The back end that all others are checked against.
#[derive(Debug)]
pub struct Reference {
    device: Device,
    store: Store,
}

impl Default for Reference {
    fn default() -> Self {
        let device = Device { eight_bit_formats: &Format::EIGHT_BIT, ..Device::host("plain reference".into()) };
        Self { device, store: Store::default() }
    }
}

impl Backend for Reference {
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
        operation.reference(&self.store);
        self.store.counters.count(operation);
        Ok(())
    }

    fn read_words(&mut self, tensor: Tensor, words: &mut [u32]) -> Result<()> {
        self.store.read_words(tensor, words)
    }

    fn counters(&mut self) -> &mut Counters {
        &mut self.store.counters
    }
}
