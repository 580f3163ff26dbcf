//! What a sequence keeps between steps.

use std::cell::RefCell;

use dipper_ops::operations::{Clear, Duplicate};
use dipper_ops::{Backend, Tensor};
use dipper_stream::{Devices, Side, StateShape};

use super::{Model, Placed};
use crate::parts::State;
use crate::{Error, Result};

/// The positions that caches start with. They double as the sequence grows.
const FIRST_CAPACITY: usize = 256;

/// One text in progress. It belongs to the [`Model`] that opened it, and lives until that closes it or is dropped.
#[derive(Debug)]
pub struct Sequence {
    pub(super) length: usize,
    capacity: usize,
    /// Each layer's state, on the device that decodes with it.
    pub(super) layers: Vec<State>,
    /// The copies of the recurrent state that were asked for, by ascending position. Steps fill them layer by layer.
    pub(super) copies: Vec<(usize, RefCell<Vec<f32>>)>,
    pub(super) images: Vec<Placed>,
}

impl Sequence {
    /// The number of tokens that it has seen.
    pub fn length(&self) -> usize {
        self.length
    }

    /// The positions that its caches have room for.
    pub fn capacity(&self) -> usize {
        self.capacity
    }
}

impl State {
    fn new(shape: &StateShape, capacity: usize, backend: &mut dyn Backend) -> Result<Self> {
        let mut state = Self::default();
        let mut allocate = || {
            for [rows, width] in &shape.fixed {
                state.fixed.push(backend.allocate(*rows, *width)?);
            }
            for width in &shape.caches {
                state.caches.push(backend.allocate(capacity, *width)?);
            }
            Ok(())
        };
        match allocate() {
            Ok(()) => Ok(state),
            Err(error) => {
                state.free(backend);
                Err(error)
            }
        }
    }

    pub(super) fn free(self, backend: &mut dyn Backend) {
        self.fixed.into_iter().chain(self.caches).for_each(|tensor| backend.free(tensor));
    }

    /// A copy on the GPU of a state that lives with the CPU, with room up to the end of `positions`.
    pub(super) fn visit_gpu(
        &self,
        shape: &StateShape,
        positions: &std::ops::Range<usize>,
        devices: &mut Devices,
    ) -> Result<Self> {
        let copy = Self::new(shape, positions.end, devices.on(Side::Gpu))?;
        self.copy_to(&copy, 0..positions.start, Side::Cpu, devices)?;
        Ok(copy)
    }

    /// Copies the fixed tensors and some positions of the caches from the device of `from` to the other.
    pub(super) fn copy_to(
        &self,
        other: &Self,
        positions: std::ops::Range<usize>,
        from: Side,
        devices: &mut Devices,
    ) -> Result<()> {
        let entries = |cache: &Tensor| cache.slice(positions.clone());
        let fixed = self.fixed.iter().copied().zip(other.fixed.iter().copied());
        let mut pairs = fixed.chain(self.caches.iter().map(entries).zip(other.caches.iter().map(entries)));
        pairs.try_for_each(|(source, target)| transfer(source, target, from, devices))
    }
}

/// Copies a tensor from the device of `from` to the other.
pub(super) fn transfer(source: Tensor, target: Tensor, from: Side, devices: &mut Devices) -> Result<()> {
    if source.size() > 0 {
        let values = devices.on(from).fetch(source)?;
        devices.on(if from == Side::Cpu { Side::Gpu } else { Side::Cpu }).write(target, &values)?;
    }
    Ok(())
}

impl Model {
    /// Starts an empty sequence. The plan has room for [`Plan::sequences`](dipper_stream::Plan::sequences) at once.
    pub fn open(&mut self) -> Result<Sequence> {
        self.open_with_capacity(FIRST_CAPACITY.min(self.residence.plan().context))
    }

    /// The same, for a caller who divides [`Plan::positions`](dipper_stream::Plan::positions) between several.
    pub fn open_with_capacity(&mut self, capacity: usize) -> Result<Sequence> {
        let mut sequence = Sequence { length: 0, capacity, layers: Vec::new(), copies: Vec::new(), images: Vec::new() };
        for layer in 0..self.architecture.layers.len() {
            let backend = self.devices.on(self.residence.plan().side(layer, false));
            match State::new(&self.architecture.units[layer].state, capacity, backend) {
                Ok(state) => sequence.layers.push(state),
                Err(error) => {
                    self.close(sequence);
                    return Err(error);
                }
            }
        }
        Ok(sequence)
    }

    /// Empties a sequence, on its devices.
    pub fn reset(&mut self, sequence: &mut Sequence) -> Result<()> {
        for (layer, state) in sequence.layers.iter().enumerate() {
            let backend = self.devices.on(self.residence.plan().side(layer, false));
            let entries = state.caches.iter().map(|cache| cache.slice(0..sequence.length));
            for target in state.fixed.iter().copied().chain(entries).filter(|tensor| tensor.size() > 0) {
                backend.record(Clear { target })?;
            }
        }
        sequence.length = 0;
        sequence.images.clear();
        Ok(())
    }

    /// Frees a sequence.
    pub fn close(&mut self, sequence: Sequence) {
        for (layer, state) in sequence.layers.into_iter().enumerate() {
            state.free(self.devices.on(self.residence.plan().side(layer, false)));
        }
    }

    /// Makes room for `more` tokens, or refuses them.
    pub(super) fn reserve(&mut self, sequence: &mut Sequence, more: usize) -> Result<()> {
        let (plan, tokens) = (self.residence.plan(), sequence.length + more);
        if tokens > plan.context {
            return Err(Error::BeyondContext { tokens, context: plan.context });
        }
        if tokens <= sequence.capacity {
            return Ok(());
        }
        self.grow(sequence, tokens.next_power_of_two().min(plan.context))
    }

    /// Gives a sequence room for more positions. It does not grow by itself while that lasts.
    pub fn grow(&mut self, sequence: &mut Sequence, capacity: usize) -> Result<()> {
        let plan = self.residence.plan();
        for (layer, state) in sequence.layers.iter_mut().enumerate() {
            let backend = self.devices.on(plan.side(layer, false));
            for cache in &mut state.caches {
                let larger = backend.allocate(capacity, cache.width())?;
                if sequence.length > 0 {
                    backend.record(Duplicate {
                        input: cache.slice(0..sequence.length),
                        output: larger.slice(0..sequence.length),
                    })?;
                }
                backend.free(std::mem::replace(cache, larger));
                // The plan allows for one cache to exist twice, and no more.
                backend.finish()?;
            }
        }
        sequence.capacity = capacity;
        Ok(())
    }
}
