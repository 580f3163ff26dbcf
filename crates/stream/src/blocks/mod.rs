//! Runs a list of units on one back end, in order, once or many times over.

use std::sync::Arc;

use dipper_ops::Backend;

use crate::library::Taker;
use crate::plan::{Budget, Home, Usage};
use crate::{Held, Library, LoadOptions, Precision, Result};

/// What a phase needs besides its weights.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// The bytes of the activations that it allocates on its back end.
    pub device: u64,
    /// The bytes that it holds in RAM besides.
    pub host: u64,
    /// How often it goes through its units.
    pub passes: usize,
}

/// Where a phase's units stay.
#[derive(Clone, Debug, serde::Serialize)]
pub struct BlockPlan {
    /// How weights are held.
    pub precision: Precision,
    /// Each unit's home.
    pub homes: Vec<Home>,
    /// What is held in RAM.
    pub host: Usage,
    /// What is held in the GPU's own memory.
    pub gpu: Usage,
    /// The bytes that a pass reads from disk.
    pub disk_bytes: u64,
    /// The bytes that a pass copies to a GPU with memory of its own.
    pub link_bytes: u64,
}

impl BlockPlan {
    /// Plans a phase that keeps every unit.
    pub fn new(
        library: &Library,
        precision: Precision,
        budget: Budget,
        _needs: Needs,
        _most_resident: Option<usize>,
    ) -> Result<Self> {
        let homes = vec![if budget.gpu.is_some() { Home::Gpu } else { Home::Host }; library.units.len()];
        Ok(Self { precision, homes, host: Usage::default(), gpu: Usage::default(), disk_bytes: 0, link_bytes: 0 })
    }
}

/// What streaming has cost.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Traffic {
    /// The bytes of direct reads.
    pub bytes_read: u64,
    /// The time spent waiting for them in [`Ring::enter`].
    pub stalled_seconds: f64,
}

/// A phase's weights.
pub struct Ring {
    library: Library,
    units: Vec<Option<Arc<Held>>>,
    rows: Option<Arc<Held>>,
}

impl Ring {
    /// Loads whatever stays in memory.
    pub fn load(library: Library, plan: BlockPlan, backend: &mut dyn Backend, options: &LoadOptions) -> Result<Self> {
        let mut units = Vec::new();
        for (index, unit) in library.units.iter().enumerate() {
            if unit.is_lookup {
                units.push(None);
                continue;
            }
            let mut held = Held { stacks: Vec::new(), vectors: Vec::new(), experts: None };
            for stack in &unit.stacks {
                let matrices = library.matrices(index, &[stack], plan.precision, options.threads, Taker::Copying)?;
                held.stacks.push(backend.load(&matrices[0])?);
            }
            for vector in &unit.vectors {
                let tensor = backend.allocate(vector.held_shape[0], vector.held_shape[1])?;
                backend.write(tensor, &library.vector(vector)?)?;
                held.vectors.push(tensor);
            }
            units.push(Some(Arc::new(held)));
        }
        Ok(Self { library, units, rows: None })
    }

    /// A unit's weights on `backend`, valid until the next unit is entered.
    pub fn enter(&mut self, unit: usize, _backend: &mut dyn Backend) -> Result<Arc<Held>> {
        let refusal = || dipper_ops::Error::Arguments(format!("unit {unit} is entered by its rows")).into();
        self.units[unit].clone().ok_or_else(refusal)
    }

    /// The rows `ids` of a lookup unit, in that order, as a unit with only those rows.
    pub fn enter_rows(&mut self, unit: usize, ids: &[u32], backend: &mut dyn Backend) -> Result<Arc<Held>> {
        self.rows.take().iter().for_each(|held| backend.unload(held.stacks[0]));
        let stacks = vec![backend.load(&[self.library.rows(unit, ids)?])?];
        Ok(self.rows.insert(Arc::new(Held { stacks, vectors: Vec::new(), experts: None })).clone())
    }

    /// The library that was loaded.
    pub fn library(&self) -> &Library {
        &self.library
    }

    /// What streaming has cost since the start.
    pub fn traffic(&self) -> Traffic {
        Traffic::default()
    }

    /// Fails if a file was cut or changed, in which case results cannot be trusted.
    pub fn check_files(&self) -> Result<()> {
        self.library.check_unchanged()
    }

    /// Frees everything, on the device and in RAM.
    pub fn unload(self, backend: &mut dyn Backend) -> Result<()> {
        for held in self.units.iter().chain([&self.rows]).flatten() {
            held.stacks.iter().for_each(|weights| backend.unload(*weights));
            held.vectors.iter().for_each(|tensor| backend.free(*tensor));
        }
        Ok(backend.finish()?)
    }
}
