//! The generating loop: jobs wait, get a slot, take steps together, and leave snapshots behind.

mod slots;
mod steps;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dipper_stream::{Reporter, Side};
use dipper_text::{Model, Step};
use slots::Slot;

use crate::snapshots::Snapshots;
use crate::task::{Door, Task};
use crate::{Ending, Engine, Error, Job, Options, Recovery, Statistics, Ticket};

/// How often the use of experts is stored during long work, which is often ended with Ctrl-C.
const BETWEEN_SAVES: Duration = Duration::from_secs(30);

/// Jobs on one model. Whoever holds it makes it work, a [`turn`](Self::turn) at a time.
pub struct Batch<'a> {
    engine: &'a mut dyn Engine,
    has_model: bool,
    pub(crate) door: Arc<Door>,
    reporter: Arc<dyn Reporter>,
    /// Both in the order of arrival.
    waiting: VecDeque<Task>,
    slots: Vec<Slot>,
    /// The step of the long lane.
    reading: Option<Step>,
    /// The seconds that the long lane has had more than the short one, while both had work.
    credit: f64,
    snapshots: Snapshots,
    statistics: Statistics,
    /// When the use of experts was last stored, and after how many steps.
    usage_saved: (Instant, u64),
}

impl<'a> Batch<'a> {
    /// A batch without jobs. It fails only if the folder for snapshots cannot be used.
    pub fn new(engine: &'a mut dyn Engine, options: &Options) -> Result<Self, Error> {
        let mut batch = Self {
            door: Door::new(engine.model().architecture().vocabulary, options.queue),
            snapshots: Snapshots::new(engine.model(), options)?,
            engine,
            has_model: true,
            reporter: options.reporter.clone(),
            waiting: VecDeque::new(),
            slots: Vec::new(),
            reading: None,
            credit: 0.0,
            statistics: Statistics::default(),
            usage_saved: (Instant::now(), 0),
        };
        batch.publish();
        Ok(batch)
    }

    /// Accepts a job, or says why not.
    pub fn submit(&mut self, job: Job) -> Result<Ticket, Error> {
        if !self.has_model {
            return Err(Error::Stopped);
        }
        let (task, ticket) = self.door.accept(job)?;
        self.enqueue(task);
        Ok(ticket)
    }

    pub(crate) fn enqueue(&mut self, task: Task) {
        self.waiting.insert(self.waiting.partition_point(|other| other.number < task.number), task);
    }

    /// Whether it has no jobs.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.slots.is_empty()
    }

    pub(crate) fn has_model(&self) -> bool {
        self.has_model
    }

    /// The model, unless a failed device could not be replaced.
    pub fn model(&mut self) -> Option<&mut Model> {
        self.has_model.then(|| self.engine.model())
    }

    /// What it is doing, but for the memory that the process holds.
    pub fn statistics(&self) -> Statistics {
        self.door.statistics()
    }

    /// Does a short piece of work: one layer of a prompt's chunk, or one token of every answer.
    pub fn turn(&mut self) {
        // Each may lose the model, and with it all jobs.
        for stage in [Self::sweep, Self::widen, Self::admit, Self::work] {
            if !self.is_idle() {
                stage(self);
            }
        }
        if self.usage_saved.0.elapsed() > BETWEEN_SAVES {
            self.rest();
        }
        self.publish();
    }

    /// Stores the use of experts for the next start, if it has changed.
    pub fn rest(&mut self) {
        let has_changed = self.usage_saved.1 != self.statistics.steps;
        if let Some(Err(error)) = self.model().filter(|_| has_changed).map(|model| model.residence().save_usage()) {
            self.reporter.warn(&error.to_string());
        }
        self.usage_saved = (Instant::now(), self.statistics.steps);
    }

    /// Fails all jobs, and keeps what their finished steps have read.
    pub fn stop(mut self) {
        self.waiting.clear();
        self.slots.iter_mut().for_each(|slot| slot.task.end(Err(Error::Stopped), 0));
        while let Some(slot) = self.slots.pop() {
            let is_between_steps = slot.share.is_none();
            self.vacate(slot, is_between_steps);
        }
        self.rest();
        self.publish();
    }

    /// Ends the jobs that have been cancelled. A chunk is finished first: a client that gave up on it will most likely
    /// send the same prompt again.
    fn sweep(&mut self) {
        while let Some(index) = self.waiting.iter().position(|task| task.audience.has_left()) {
            self.waiting.remove(index).into_iter().for_each(|mut task| task.end(Ok(Ending::Cancelled), 0));
        }
        while let Some(index) = self.slots.iter().position(|slot| slot.share.is_none() && slot.task.audience.has_left())
        {
            self.retire(index, Ok(Ending::Cancelled));
        }
    }

    /// Answers an error that has spoiled some slots.
    fn fail(&mut self, error: dipper_text::Error, is_spoiled: impl Fn(&Slot) -> bool) {
        let Some(message) = self.recover(error) else { return };
        while let Some(index) = self.slots.iter().position(&is_spoiled) {
            self.retire(index, Err(Error::Failed(message.clone())));
        }
    }

    /// Lets the engine answer an error. If it changes nothing, returns the message for the jobs that met the error.
    /// Otherwise all jobs go on with the new model, or fail if there is none.
    fn recover(&mut self, error: dipper_text::Error) -> Option<String> {
        if matches!(error, dipper_text::Error::Backend(_)) {
            // The device may have been wrong for a while, and a new plan must find this memory free.
            self.snapshots.empty_memory();
        }
        let longest = self.slots.iter().map(|slot| &slot.task).chain(&self.waiting).map(|task| task.ids.len()).max();
        let loss = match self.engine.recover(error, longest.unwrap_or(1)) {
            Recovery::Unchanged(message) => return Some(message),
            Recovery::Replaced => None,
            Recovery::Lost(message) => Some(Error::Failed(message)),
        };
        (self.reading, self.has_model) = (None, loss.is_none());
        std::mem::take(&mut self.slots).into_iter().for_each(|slot| self.enqueue(slot.task));
        match loss {
            Some(error) => self.waiting.drain(..).for_each(|mut task| task.end(Err(error.clone()), 0)),
            None => self.snapshots.follow_plan(self.engine.model()),
        }
        None
    }

    fn publish(&mut self) {
        if !self.has_model {
            return;
        }
        let (positions, model) = (self.positions_held(), self.engine.model());
        let devices = model.devices();
        let gpu_bytes = devices.gpu.as_mut().map_or(0, |gpu| gpu.counters().bytes_held);
        let device = devices.on(if devices.gpu.is_some() { Side::Gpu } else { Side::Cpu }).device().kind.name();
        let (plan, traffic) = (model.residence().plan(), model.residence().traffic());
        let (experts, disk) =
            (traffic.as_ref().map(|all| all.experts).unwrap_or_default(), traffic.map(|all| all.disk));
        self.door.publish(Statistics {
            device,
            precision: plan.precision.name(),
            context: plan.context,
            slots: plan.sequences,
            running: self.slots.len(),
            positions,
            planned_positions: plan.positions,
            snapshot_bytes: self.snapshots.memory_bytes(),
            planned_snapshot_bytes: plan.host.snapshots,
            snapshot_disk_bytes: self.snapshots.disk_bytes(),
            planned_bytes: plan.host.total(),
            gpu_bytes,
            planned_gpu_bytes: plan.gpu.total(),
            expert_requests: experts.requests,
            expert_hits: experts.gpu_hits + experts.host_hits,
            disk_bytes: disk.as_ref().map_or(0, |disk| disk.bytes_read),
            disk_busy_seconds: disk.map_or(0.0, |disk| disk.busy_seconds),
            ..self.statistics
        });
    }
}
