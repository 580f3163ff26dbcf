//! Weights on a device, and the way there for those that stay.

use std::ops::Index;

use bytes::Bytes;
use dipper_ops::{Backend, Tensor, Weights};

use crate::library::Taker;
use crate::{Library, Precision, Result, StackId, StackSpec, VectorId, VectorSpec};

/// A unit's weights on one device.
#[derive(Debug, Default)]
pub struct Held {
    pub(crate) stacks: Vec<Weights>,
    pub(crate) vectors: Vec<Tensor>,
    /// The experts' gate, up and down stacks, unless they stream.
    pub experts: Option<[Weights; 3]>,
}

impl Held {
    /// Frees the stacks and vectors of a unit whose experts stream.
    pub(crate) fn free(&self, backend: &mut dyn Backend) {
        self.stacks.iter().for_each(|weights| backend.unload(*weights));
        self.vectors.iter().for_each(|tensor| backend.free(*tensor));
    }
}

impl Index<StackId> for Held {
    type Output = Weights;

    fn index(&self, id: StackId) -> &Weights {
        &self.stacks[id.0]
    }
}

impl Index<VectorId> for Held {
    type Output = Tensor;

    fn index(&self, id: VectorId) -> &Tensor {
        &self.vectors[id.0]
    }
}

/// Puts a vector's values on a device.
pub(crate) fn write_vector(spec: &VectorSpec, values: &[f32], backend: &mut dyn Backend) -> Result<Tensor> {
    let tensor = backend.allocate(spec.held_shape[0], spec.held_shape[1])?;
    backend.write(tensor, values)?;
    Ok(tensor)
}

impl Library {
    /// Loads some of a unit's stacks, without a copy if the device can read mapped files. What it pins joins `pinned`.
    pub(crate) fn load(
        &self,
        unit: usize,
        specs: &[&StackSpec],
        precision: Precision,
        threads: usize,
        backend: &mut dyn Backend,
        pinned: &mut Vec<Bytes>,
    ) -> Result<Vec<Weights>> {
        let (mut stacks, is_copied) = (Vec::new(), !backend.device().reads_mapped_files);
        // What a GPU copies passes through RAM one stack at a time.
        for specs in specs.chunks(if is_copied { 1 } else { usize::MAX }) {
            let mut pin = |memory: &Bytes| pinned.extend(backend.pin(memory).then(|| memory.clone()));
            let taker = if is_copied { Taker::Copying } else { Taker::InPlace(&mut pin) };
            for matrices in self.matrices(unit, specs, precision, threads, taker)? {
                stacks.push(backend.load(&matrices)?);
            }
            if is_copied {
                backend.finish()?;
            }
        }
        Ok(stacks)
    }
}
