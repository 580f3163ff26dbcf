//! Loads what a phase keeps on the device and in RAM.

use bytes::Bytes;
use dipper_ops::{Backend, DeviceKind, Matrix, Pages};

use super::{BlockPlan, DOUBLE, Ring};
use crate::feed::Feed;
use crate::held::write_vector;
use crate::library::Taker;
use crate::plan::Home;
use crate::reader::Reader;
use crate::{LoadOptions, Result, StackSpec};

impl Ring {
    /// Fills a new ring. What stays on the device comes first, so that it passes through RAM while that is still empty.
    pub(super) fn fill(&mut self, backend: &mut dyn Backend, options: &LoadOptions) -> Result<()> {
        let plan = &self.plan;
        let in_ram: Vec<_> = plan.streamed().filter(|unit| plan.homes[*unit] == Home::Host).collect();
        let steps = (plan.homes.len() + in_ram.len()) as u64;
        let mut done = 0;
        let mut report = || {
            done += 1;
            options.reporter.progress("loading", done, steps);
        };
        self.load_residents(backend, options.threads, &mut report)?;
        if !backend.device().shares_host_memory {
            self.slots.reserve(&self.plan, backend)?;
        }
        let mut is_direct = true;
        for unit in in_ram {
            let pinned = &mut self.pinned;
            let mut pin = |memory: &Bytes| is_direct &= pin(memory, backend, pinned);
            self.in_ram[unit] = match self.reader.has_files() {
                true => self.reader.read_to_keep(unit, pin)?,
                false => {
                    let made = random_matrices(&self.reader, &self.plan, unit)?;
                    made.iter().map(|matrix| pinnable(matrix, &mut pin)).collect::<Result<_>>()?
                }
            };
            report();
        }
        if let (bytes, count @ 1..) = self.plan.read_buffers()
            && self.reader.has_files()
        {
            let feed = self.feed.insert(Feed::new(&self.reader.disk, bytes, count)?);
            is_direct &= pin(feed.memory(), backend, &mut self.pinned);
        }
        if !is_direct && backend.device().kind != DeviceKind::Cpu {
            options.reporter.warn("the GPU's driver cannot read blocks where they lie in RAM, so they take a slower way through a staging buffer");
        }
        self.check_files()
    }

    /// Loads every unit's vectors and computed stacks, and the other stacks of the units that do not stream.
    fn load_residents(&mut self, backend: &mut dyn Backend, threads: usize, report: &mut dyn FnMut()) -> Result<()> {
        let (reader, precision) = (&self.reader, self.plan.precision);
        let library = &reader.library;
        let kept = |unit: usize| {
            let (streams, is_lookup) = (self.plan.streams(unit), library.units[unit].is_lookup);
            library.units[unit].stacks.iter().filter(move |stack| !is_lookup && (!streams || stack.is_computed()))
        };
        // A card takes stacks from pinned buffers, one of which the drive fills while it copies from the other.
        let mut direct: Vec<(usize, &StackSpec)> = Vec::new();
        for unit in (0..library.units.len()).filter(|_| !backend.device().shares_host_memory) {
            for stack in kept(unit) {
                direct.extend(library.locate(unit, stack, 0, precision)?.map(|_| (unit, stack)));
            }
        }
        let mut feed = Feed::new(&reader.disk, self.plan.loading_buffer_bytes(), direct.len().min(DOUBLE))?;
        if !direct.is_empty() {
            pin(feed.memory(), backend, &mut self.pinned);
        }
        let mut next = 0;
        for (index, unit) in library.units.iter().enumerate() {
            let held = &mut self.resident[index];
            for stack in kept(index) {
                if !direct.get(next).is_some_and(|(_, other)| std::ptr::eq(*other, stack)) {
                    held.stacks.extend(library.load(index, &[stack], precision, threads, backend, &mut self.pinned)?);
                    continue;
                }
                for (tag, (unit, stack)) in direct.iter().enumerate().skip(next).take(DOUBLE) {
                    feed.start(tag, || reader.fetch(*unit, stack.matrices()))?;
                }
                held.stacks.push(backend.load(&feed.take(next)?)?);
                backend.finish()?;
                next += 1;
            }
            for vector in unit.vectors.iter().filter(|_| !unit.is_lookup) {
                held.vectors.push(write_vector(vector, &library.vector(vector)?, backend)?);
            }
            report();
        }
        self.pinned.retain(|memory| memory.as_ptr() != feed.memory().as_ptr());
        Ok(backend.unpin(feed.memory())?)
    }
}

fn pin(memory: &Bytes, backend: &mut dyn Backend, pinned: &mut Vec<Bytes>) -> bool {
    let is_pinned = backend.pin(memory);
    pinned.extend(is_pinned.then(|| memory.clone()));
    is_pinned
}

/// Makes the random matrices that stand for those which a unit would read from disk.
pub(super) fn random_matrices(reader: &Reader, plan: &BlockPlan, unit: usize) -> Result<Vec<Matrix>> {
    let stacks: Vec<_> = reader.library.units[unit].stacks.iter().filter(|stack| !stack.is_computed()).collect();
    Ok(reader.library.matrices(unit, &stacks, plan.precision, 1, Taker::Copying)?.concat())
}

/// Pins a matrix that has pages of its own. Its scales start within a page, so they move to one of their own.
fn pinnable(matrix: &Matrix, pin: &mut impl FnMut(&Bytes)) -> Result<Matrix> {
    pin(matrix.codes());
    if matrix.scales().is_empty() {
        return Ok(matrix.clone());
    }
    let mut scales = Pages::new(matrix.scales().len())?;
    scales.copy_from_slice(matrix.scales());
    let scales = scales.freeze();
    pin(&scales);
    Ok(Matrix::new(matrix.format(), matrix.rows(), matrix.columns(), matrix.codes().clone(), scales)?)
}
