//! Brings what a sequence keeps to the host and back, in a form that is the same wherever its layers live.
//!
//! Cache entries can be read at any time. The recurrent state holds only the present, so a copy from the middle of a
//! step has to be asked for beforehand.

use std::cell::RefCell;
use std::ops::Range;

use dipper_ops::Tensor;

use super::{Model, Sequence};
use crate::Result;
use crate::parts::append;

impl Sequence {
    /// The copies from [`Model::copy_state_at`] whose positions have been passed, in the order of those.
    pub fn take_copies(&mut self) -> Vec<(usize, Vec<f32>)> {
        let complete = self.copies.partition_point(|(position, _)| *position <= self.length);
        self.copies.drain(..complete).map(|(position, values)| (position, values.into_inner())).collect()
    }
}

impl Model {
    /// Asks for a copy of the recurrent state as it will be after `position` tokens, which no step has begun to reach.
    pub fn copy_state_at(&self, sequence: &mut Sequence, position: usize) {
        if let Err(index) = sequence.copies.binary_search_by_key(&position, |(position, _)| *position) {
            let values = Vec::with_capacity(self.architecture.state_size().fixed);
            sequence.copies.insert(index, (position, RefCell::new(values)));
        }
    }

    /// The recurrent state as it is now: each layer's fixed tensors.
    pub fn read_state(&mut self, sequence: &Sequence) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(self.architecture.state_size().fixed);
        for (layer, state) in sequence.layers.iter().enumerate() {
            let backend = self.devices.on(self.residence.plan().side(layer, false));
            append(state.fixed.iter().copied(), backend, &mut values)?;
        }
        Ok(values)
    }

    /// Some positions' entries: `[positions, width]` for each cache of each layer.
    pub fn read_entries(&mut self, sequence: &Sequence, positions: Range<usize>) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(self.architecture.state_size().position * positions.len());
        for (layer, state) in sequence.layers.iter().enumerate() {
            let backend = self.devices.on(self.residence.plan().side(layer, false));
            append(state.caches.iter().map(|cache| cache.slice(positions.clone())), backend, &mut values)?;
        }
        Ok(values)
    }

    /// Fills some positions, for which the sequence has room, with the first of the `count` positions that
    /// [`read_entries`](Self::read_entries) gave.
    pub fn write_entries(
        &mut self,
        sequence: &mut Sequence,
        positions: Range<usize>,
        mut values: &[f32],
        count: usize,
    ) -> Result<()> {
        for (layer, state) in sequence.layers.iter().enumerate() {
            for cache in &state.caches {
                self.write_next(layer, cache.slice(positions.clone()), &mut values, count * cache.width())?;
            }
        }
        Ok(())
    }

    /// Makes a sequence whose entries have been written go on after `length` tokens, from the recurrent state then.
    pub fn resume_at(&mut self, sequence: &mut Sequence, length: usize, mut values: &[f32]) -> Result<()> {
        for (layer, state) in sequence.layers.iter().enumerate() {
            for tensor in &state.fixed {
                self.write_next(layer, *tensor, &mut values, tensor.size())?;
            }
        }
        sequence.length = length;
        Ok(())
    }

    /// Takes `count` values off the front of `values`, and fills a layer's tensor with the first of them.
    fn write_next(&mut self, layer: usize, tensor: Tensor, values: &mut &[f32], count: usize) -> Result<()> {
        let taken = values.split_off(..count).expect("the values were read from a sequence of this model");
        if tensor.size() > 0 {
            self.devices.on(self.residence.plan().side(layer, false)).write(tensor, &taken[..tensor.size()])?;
        }
        Ok(())
    }
}
