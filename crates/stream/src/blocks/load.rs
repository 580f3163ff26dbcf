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
            self.in_ram[unit] = match self.reader.library.must_make(unit, self.plan.precision) {
                false => self.reader.read_to_keep(unit, pin)?,
                true => {
                    let made = make_matrices(&self.reader, &self.plan, unit, options.threads)?;
                    made.iter().map(|matrix| pinnable(matrix, &mut pin)).collect::<Result<_>>()?
                }
            };
            report();
        }
        if let (bytes, count @ 1..) = self.plan.read_buffers()
            && !self.plan.on_disk().any(|unit| self.reader.library.must_make(unit, self.plan.precision))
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

/// Makes the matrices that a unit would otherwise read from disk: random ones, or decoded and adapted ones.
pub(super) fn make_matrices(reader: &Reader, plan: &BlockPlan, unit: usize, threads: usize) -> Result<Vec<Matrix>> {
    let stacks = reader.library.units[unit].stacks.iter().filter(|stack| !stack.is_computed());
    // One by one, so that each has pages of its own.
    let made = stacks.map(|stack| reader.library.matrices(unit, &[stack], plan.precision, threads, Taker::Copying));
    Ok(made.collect::<Result<Vec<_>>>()?.concat().concat())
}

/// Pins a matrix. Its codes or scales move to pages of their own if they start within one.
fn pinnable(matrix: &Matrix, pin: &mut impl FnMut(&Bytes)) -> Result<Matrix> {
    let mut pinned = |bytes: &Bytes, has_own_pages: bool| -> Result<Bytes> {
        if bytes.is_empty() {
            return Ok(Bytes::new());
        }
        let mut bytes = bytes.clone();
        if !has_own_pages {
            let mut pages = Pages::new(bytes.len())?;
            pages.copy_from_slice(&bytes);
            bytes = pages.freeze();
        }
        pin(&bytes);
        Ok(bytes)
    };
    let codes = pinned(matrix.codes(), matrix.codes().as_ptr().addr().is_multiple_of(4096))?;
    Ok(Matrix::new(matrix.format(), matrix.rows(), matrix.columns(), codes, pinned(matrix.scales(), false)?)?)
}
