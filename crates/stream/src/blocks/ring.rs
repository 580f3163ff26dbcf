//! Brings each unit of a phase to the device ahead of its turn.
//!
//! Three things go on at once: the drive reads one unit, the link copies the one before, and the device runs the one
//! before that. No thread of ours drives them: [`Ring::enter`] starts whatever can start, and waits only for the
//! unit that it is asked for.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use dipper_ops::{Backend, Mark, Matrix, Weights};

use super::load::make_matrices;
use super::slots::{Slots, by_stack};
use super::{BlockPlan, DOUBLE};
use crate::feed::Feed;
use crate::plan::Home;
use crate::reader::Reader;
use crate::stored::{Folder, Naming};
use crate::{Held, Library, LoadOptions, Result};

/// What reading from disk has cost.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Traffic {
    /// The bytes of direct reads, those of loading included.
    pub bytes_read: u64,
    /// The time that [`Ring::enter`] has waited for them. The device may have been busy meanwhile.
    pub stalled_seconds: f64,
}

/// A phase's weights, each where the plan puts it.
pub struct Ring {
    pub(super) plan: BlockPlan,
    /// For each unit, what stays on the device, and the matrices that wait in RAM.
    pub(super) resident: Vec<Held>,
    pub(super) in_ram: Vec<Vec<Matrix>>,
    pub(super) slots: Slots,
    pub(super) feed: Option<Feed>,
    pub(super) pinned: Vec<Bytes>,
    pub(super) reader: Reader,
    /// The unit that was entered last.
    current: Option<(usize, Arc<Held>)>,
    /// Its stacks that go when it is left: rows of a lookup unit, or matrices that the device reads where they lie.
    visiting: Vec<Weights>,
    /// The end of the work that was recorded before it.
    mark: Option<Mark>,
    stalled_seconds: f64,
    threads: usize,
    /// Last, so that its files are closed before a temporary one is removed.
    _quantised: Option<Folder>,
}

/// A phase's converted weights on disk. Those that are not kept go when this is dropped.
pub struct Copies {
    _folder: Option<Folder>,
}

impl BlockPlan {
    /// Writes now the converted weights that [`Ring::load`] would have to write in order to stream them.
    pub fn write_copies(&self, library: &mut Library, options: &LoadOptions) -> Result<Copies> {
        Ok(Copies { _folder: self.streamed().next().map(|_| self.convert(library, options)).transpose()?.flatten() })
    }

    /// Puts converted weights on disk. Decoded and adapted ones go there only if they would otherwise be made at every
    /// pass: making them takes about as long as reading them, and each copy would take as much room as the model.
    fn convert(&self, library: &mut Library, options: &LoadOptions) -> Result<Option<Folder>> {
        if library.has_recipes(self.precision) && (self.passes <= 1 || self.on_disk().next().is_none()) {
            return Ok(None);
        }
        let (entry, streams) = (library.entry(options)?, self.streamed().next().is_some());
        library.quantise(self.precision, streams, Naming::Contents, entry.as_ref(), options)
    }
}

impl Ring {
    /// Loads whatever stays in memory. Units whose home is the disk, but which do not lie there as they are held, are
    /// made each time they are entered.
    pub fn load(
        mut library: Library,
        plan: BlockPlan,
        backend: &mut dyn Backend,
        options: &LoadOptions,
    ) -> Result<Self> {
        let units = library.units.len();
        if plan.homes.len() != units {
            return Err(misuse(format!("a plan for {} units cannot load {units}", plan.homes.len())));
        }
        let quantised = plan.convert(&mut library, options)?;
        let mut ring = Self {
            resident: (0..units).map(|_| Held::default()).collect(),
            in_ram: vec![Vec::new(); units],
            slots: Slots::default(),
            feed: None,
            pinned: Vec::new(),
            reader: Reader::new(library, plan.precision, options)?,
            plan,
            current: None,
            visiting: Vec::new(),
            mark: None,
            stalled_seconds: 0.0,
            threads: options.threads,
            _quantised: quantised,
        };
        match ring.fill(backend, options) {
            Ok(()) => Ok(ring),
            Err(error) => {
                // The first failure is the one to report.
                let _ = ring.unload(backend);
                Err(error)
            }
        }
    }

    /// A unit's weights on `backend`, valid until another unit is entered.
    ///
    /// It starts the work recorded so far, and returns once that of the unit before the last is done. So the host
    /// records one unit while the device runs the one before, and never gets further ahead.
    pub fn enter(&mut self, unit: usize, backend: &mut dyn Backend) -> Result<Arc<Held>> {
        if let Some((_, held)) = self.current.as_ref().filter(|(current, _)| *current == unit) {
            return Ok(held.clone());
        }
        if self.library().units.get(unit).is_none_or(|unit| unit.is_lookup) {
            return Err(misuse(format!("unit {unit} is missing, or a lookup table")));
        }
        self.leave(backend)?;
        let upcoming = self.upcoming(unit);
        let to_read = self.unread(&upcoming);
        self.feed.iter_mut().for_each(|feed| feed.keep_only(&to_read));
        self.read_ahead(&upcoming)?;

        let Held { stacks, vectors, .. } = &self.resident[unit];
        let mut held = Held { stacks: stacks.clone(), vectors: vectors.clone(), experts: None };
        if self.plan.streams(unit) {
            let (mut brought, mut kept) = (self.bring(unit, &upcoming, backend)?.into_iter(), held.stacks.into_iter());
            let stacks = self.library().units[unit].stacks.iter();
            held.stacks =
                stacks.flat_map(|stack| if stack.is_computed() { kept.next() } else { brought.next() }).collect();
        }
        self.copy_ahead(unit, &upcoming, backend)?;
        if self.plan.streams(unit) {
            // A back end gives back the read buffers that it has finished with when it is next asked about its work.
            backend.mark()?;
        }
        self.read_ahead(if self.plan.streams(unit) { &upcoming[1..] } else { &upcoming })?;
        Ok(self.current.insert((unit, Arc::new(held))).1.clone())
    }

    /// The rows `ids` of a lookup unit, in that order, as a unit with only those rows. Nothing else of it is read.
    pub fn enter_rows(&mut self, unit: usize, ids: &[u32], backend: &mut dyn Backend) -> Result<Arc<Held>> {
        self.leave(backend)?;
        self.visiting.push(backend.load(&[self.reader.library.rows(unit, ids)?])?);
        Ok(Arc::new(Held { stacks: self.visiting.clone(), ..Held::default() }))
    }

    fn leave(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.current = None;
        self.visiting.drain(..).for_each(|stack| backend.unload(stack));
        Ok(self.mark.replace(backend.mark()?).map_or(Ok(()), |earlier| backend.wait(earlier))?)
    }

    /// The units that stream in the order in which they are expected, from `unit` on.
    fn upcoming(&self, unit: usize) -> Vec<usize> {
        let next_pass = self.plan.streamed().filter(|other| *other < unit && self.plan.passes > 1);
        self.plan.streamed().filter(|other| *other >= unit).chain(next_pass).collect()
    }

    /// The first of `units` that have to come from disk, as many as there are buffers.
    fn unread(&self, units: &[usize]) -> Vec<usize> {
        let is_unread = |unit: &usize| self.plan.homes[*unit] == Home::Disk && self.slots.of(*unit).is_none();
        units.iter().copied().filter(is_unread).take(DOUBLE).collect()
    }

    /// Starts those reads in order. Returns false if the buffers run out.
    fn read_ahead(&mut self, units: &[usize]) -> Result<bool> {
        let unread = self.unread(units);
        let Some(feed) = &mut self.feed else { return Ok(true) };
        for unit in unread {
            if !feed.start(unit, || self.reader.fetch_unit(unit))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The stacks of a unit that streams, which is the first of `upcoming`.
    fn bring(&mut self, unit: usize, upcoming: &[usize], backend: &mut dyn Backend) -> Result<Vec<Weights>> {
        if self.slots.of(unit).is_none() {
            self.hasten(unit, upcoming, backend)?;
            let (matrices, size) = (self.matrices(unit)?, &self.plan.sizes[unit]);
            let next = upcoming.get(1..2).unwrap_or_default();
            match self.slots.spare(size.kind, next).or_else(|| self.slots.spare(size.kind, &[])) {
                Some(slot) => self.slots.fill(slot, unit, &matrices, backend)?,
                None => {
                    for (_, matrices) in by_stack(&size.shapes, &matrices) {
                        self.visiting.push(backend.load(matrices)?);
                    }
                }
            }
        }
        Ok(self.slots.of(unit).unwrap_or(&self.visiting).to_vec())
    }

    /// Frees buffers before a wait for the read of `unit`: for that read, and so that the drive has its next one.
    fn hasten(&mut self, unit: usize, upcoming: &[usize], backend: &mut dyn Backend) -> Result<()> {
        if self.is_at_hand(unit) {
            return Ok(());
        }
        if !self.slots.is_empty() && !self.read_ahead(upcoming)? {
            backend.finish_copies()?;
            self.read_ahead(upcoming)?;
        }
        if !self.read_ahead(&[unit])? {
            // The read of a unit that was skipped to can find both buffers taken by later units.
            self.feed.iter_mut().for_each(|feed| feed.keep_only(&[]));
            backend.finish()?;
            self.read_ahead(upcoming)?;
        }
        Ok(())
    }

    /// Starts to copy the next units into the slots that `unit` and they leave free, if their bytes are in RAM.
    fn copy_ahead(&mut self, unit: usize, upcoming: &[usize], backend: &mut dyn Backend) -> Result<()> {
        let soonest = &upcoming[..upcoming.len().min(DOUBLE)];
        for &next in soonest.iter().filter(|next| **next != unit) {
            if self.slots.of(next).is_none() {
                let slot = self.slots.spare(self.plan.sizes[next].kind, soonest);
                let Some(slot) = slot.filter(|_| self.is_at_hand(next)) else { break };
                let matrices = self.matrices(next)?;
                self.slots.fill(slot, next, &matrices, backend)?;
            }
        }
        Ok(())
    }

    fn is_at_hand(&mut self, unit: usize) -> bool {
        self.plan.homes[unit] == Home::Host || self.feed.as_mut().is_some_and(|feed| feed.is_ready(unit))
    }

    /// The matrices of a unit that streams, once they are in RAM.
    fn matrices(&mut self, unit: usize) -> Result<Vec<Matrix>> {
        if self.plan.homes[unit] == Home::Host {
            return Ok(self.in_ram[unit].clone());
        }
        let started = Instant::now();
        let matrices = match &mut self.feed {
            Some(feed) => feed.take(unit),
            None => make_matrices(&self.reader, &self.plan, unit, self.threads),
        };
        self.stalled_seconds += started.elapsed().as_secs_f64();
        matrices
    }

    /// The library that was loaded.
    pub fn library(&self) -> &Library {
        &self.reader.library
    }

    /// What reading from disk has cost since the start.
    pub fn traffic(&self) -> Traffic {
        Traffic { bytes_read: self.reader.disk.statistics().bytes_read, stalled_seconds: self.stalled_seconds }
    }

    /// Fails if a file was cut or changed, in which case results cannot be trusted.
    pub fn check_files(&self) -> Result<()> {
        self.library().check_unchanged()
    }

    /// Waits for the device, and frees everything there and in RAM. A ring that is only dropped leaves its stacks and
    /// pinned memory with the back end.
    pub fn unload(mut self, backend: &mut dyn Backend) -> Result<()> {
        self.feed = None;
        self.visiting.iter().for_each(|stack| backend.unload(*stack));
        self.resident.iter().for_each(|held| held.free(backend));
        self.slots.free(backend);
        let mut outcome = backend.finish();
        for memory in &self.pinned {
            outcome = outcome.and(backend.unpin(memory));
        }
        Ok(outcome?)
    }
}

fn misuse(reason: String) -> crate::Error {
    dipper_ops::Error::Arguments(reason).into()
}
