//! What adapters add to a model's tensors.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;

use dipper_checkpoint::{Checkpoint, TensorInfo};
use xxhash_rust::xxh3::Xxh3;

use super::decode::read_values;
use crate::Result;

/// A difference `[rows, columns]`, as tensors of floats.
#[derive(Clone, Debug)]
pub enum Change {
    /// The product `up · down`.
    LowRank {
        /// `[rows, rank]`
        up: TensorInfo,
        /// `[rank, columns]`
        down: TensorInfo,
    },
    /// One tensor. A vector has a row for each value.
    Whole(TensorInfo),
}

/// Consecutive rows of a change that belong to consecutive rows of a model's tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    /// The first in the change.
    pub from: usize,
    /// The first in the model's tensor.
    pub to: usize,
    /// How many.
    pub rows: usize,
}

/// One adapter's part in one tensor. Its maker has checked that the shapes agree.
#[derive(Clone, Debug)]
pub struct Update {
    /// The adapter.
    pub file: Arc<Checkpoint>,
    /// What it holds for this tensor.
    pub change: Change,
    /// What that is multiplied by.
    pub scale: f32,
    /// Where its rows go.
    pub runs: Vec<Run>,
}

/// All that a set of adapters adds to a model.
#[derive(Clone, Debug, Default)]
pub struct Updates {
    by_tensor: BTreeMap<String, Vec<Update>>,
    /// The adapters, for people.
    names: Vec<String>,
    key: Option<u128>,
}

impl Updates {
    /// Adds an adapter's updates, by the names of the model's tensors. `contents` tells its file from any other.
    pub fn add(&mut self, name: String, contents: u128, updates: Vec<(String, Update)>) {
        let mut hasher = Xxh3::new();
        (self.key, contents).hash(&mut hasher);
        for (tensor, update) in updates.into_iter().filter(|(_, update)| update.scale != 0.0) {
            (&tensor, update.scale.to_bits(), &update.runs).hash(&mut hasher);
            self.by_tensor.entry(tensor).or_default().push(update);
            self.key = Some(hasher.digest128());
        }
        self.names.push(name);
    }

    /// A number that differs between sets that give different weights. There is none if nothing changes.
    pub fn key(&self) -> Option<u128> {
        self.key
    }

    pub(crate) fn names(&self) -> &[String] {
        &self.names
    }

    pub(crate) fn of(&self, tensor: &str) -> &[Update] {
        self.by_tensor.get(tensor).map_or(&[], Vec::as_slice)
    }

    /// Adds what there is for a vector to its values.
    pub(crate) fn apply(&self, tensor: &str, values: &mut [f32]) -> Result<()> {
        for Update { file, change, scale, runs } in self.of(tensor) {
            let Change::Whole(difference) = change else { unreachable!("a vector has no factors") };
            for run in runs {
                let added = read_values(file, difference, run.from, run.rows)?;
                values[run.to..].iter_mut().zip(added).for_each(|(value, added)| *value += scale * added);
            }
        }
        Ok(())
    }

    /// Fails if an adapter was cut or changed since it was opened.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        let mut files: Vec<_> = self.by_tensor.values().flatten().map(|update| &update.file).collect();
        files.sort_by_key(|file| Arc::as_ptr(file));
        files.dedup_by_key(|file| Arc::as_ptr(file));
        Ok(files.into_iter().try_for_each(|file| file.check_unchanged())?)
    }
}
