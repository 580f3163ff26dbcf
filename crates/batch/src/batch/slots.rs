//! Who holds a sequence. All sequences share the plan's positions, so one job can have the whole context, or many
//! a part each. When positions run out, the latest job steps back into the queue, and goes on later from its snapshot.

use std::time::Instant;

use dipper_stream::plan::BULK_PROMPT;
use dipper_stream::system::return_freed_memory;
use dipper_text::{Model, Sequence};

use super::Batch;
use super::steps::Lane;
use crate::snapshots::{Key, Loan, Snapshots, StateCopy, Worth};
use crate::task::Task;
use crate::{Ending, Error, Event, Reuse};

/// The least positions that an answer is given at a time.
const GROWTH: usize = 256;
/// The latest ends of messages that get a snapshot where memory is to spare.
const SPARE_MARKS: usize = 8;

/// A job with a sequence.
pub(super) struct Slot {
    pub task: Task,
    pub sequence: Sequence,
    /// Its lane and its rows in a step that is under way.
    pub share: Option<(Lane, usize)>,
    /// Until its first logits in this slot: when it came, and the length that it came with.
    pub reading_since: Option<(Instant, usize)>,
    /// Where later prompts are likely to go on from, the likeliest first.
    pub marks: Vec<(usize, Worth)>,
    /// The memory for the copies of recurrent state that the step in hand makes.
    pub loans: Vec<Loan>,
    /// The end of the latest chunk, whose snapshot is of use only until there is a later one.
    interim: Option<usize>,
    /// How it ends, from the step that decided that until it is retired.
    pub end: Option<Result<Ending, Error>>,
}

impl Slot {
    /// The tokens that its sequence has not seen.
    pub fn pending(&self) -> usize {
        self.task.ids.len() - self.sequence.length()
    }

    pub fn is_in(&self, lane: Lane) -> bool {
        self.share.is_some_and(|(own, _)| own == lane)
    }

    /// Whether it is in no step, and has room for one.
    pub fn is_ready(&self) -> bool {
        self.share.is_none() && self.task.ids.len() <= self.sequence.capacity()
    }

    /// Whether it reads a prompt that is long enough for a GPU to take all layers.
    pub fn is_bulk(&self) -> bool {
        self.reading_since.is_some_and(|(_, restored)| self.task.ids.len() - restored >= BULK_PROMPT)
    }

    /// Stores what it has read, with the copies that its last step made, and perhaps its present state.
    pub fn save(&mut self, with_present: bool, snapshots: &mut Snapshots, model: &mut Model) {
        let worth = |position| self.marks.iter().find(|(at, _)| *at == position).map(|(_, worth)| *worth);
        let copies = self.sequence.take_copies().into_iter().zip(self.loans.drain(..));
        let copy = |((position, values), loan)| StateCopy {
            position,
            values,
            worth: worth(position).unwrap_or_default(),
            loan,
        };
        let (copies, length) = (copies.map(copy).collect(), self.sequence.length());
        let keys: Vec<Key> = self.task.keys().take(length).collect();
        let latest = snapshots.save(&keys, copies, with_present, model, &self.sequence);
        if latest > self.interim {
            self.interim.into_iter().for_each(|position| snapshots.forget_state(&keys[..position]));
            self.interim = latest.filter(|at| *at == length && worth(length).is_none());
        }
    }
}

/// The marks of a prompt that shares `shared` positions with stored text.
fn marks(task: &Task, shared: usize) -> Vec<(usize, Worth)> {
    // One token before the end, so that the same prompt again has something to compute its logits from.
    let end = task.prompt - 1;
    let (first, last) = (task.boundaries.first().copied(), task.boundaries.last().copied());
    let likely = [Some(end), last, Some(shared.min(end)), first].into_iter().flatten().map(|at| (at, Worth::Likely));
    let spare = task.boundaries.iter().rev().take(SPARE_MARKS).map(|at| (*at, Worth::Spare));
    let mut marks: Vec<(usize, Worth)> = Vec::new();
    for mark in likely.chain(spare) {
        if marks.iter().all(|other| other.0 != mark.0) {
            marks.push(mark);
        }
    }
    marks
}

impl Batch<'_> {
    pub(super) fn positions_held(&self) -> usize {
        self.slots.iter().map(|slot| slot.sequence.capacity()).sum()
    }

    /// The context, and the positions that no slot holds.
    fn room(&mut self) -> (usize, usize) {
        let held = self.positions_held();
        let plan = self.engine.model().residence().plan();
        (plan.context, plan.positions - held)
    }

    /// Gives slots to waiting jobs in their order, as far as slots and positions last.
    pub(super) fn admit(&mut self) {
        let mut index = 0;
        while index < self.waiting.len() && self.slots.len() < self.engine.model().residence().plan().sequences {
            let ((context, free), task) = (self.room(), &self.waiting[index]);
            let (tokens, capacity) = (task.ids.len(), (task.ids.len() + GROWTH).min(task.most_positions(context)));
            if capacity > free {
                break;
            } else if self.is_better_off_waiting(index) {
                index += 1;
            } else if let Some(mut task) = self.waiting.remove(index) {
                if tokens > context {
                    // It was accepted for a device that has been replaced since.
                    task.end(Err(Error::TooLong { tokens, context }), 0);
                } else {
                    self.seat(task, capacity);
                }
            }
        }
        for (ahead, task) in self.waiting.iter_mut().enumerate() {
            if task.started.is_none() && !std::mem::replace(&mut task.knows_it_waits, true) {
                let _ = task.audience.tell(Event::Queued { ahead });
            }
        }
    }

    /// Whether a running job is about to leave a snapshot that saves a waiting one much work.
    fn is_better_off_waiting(&mut self, index: usize) -> bool {
        let task = &mut self.waiting[index];
        let is_unmet = |(number, position)| {
            self.slots.iter().any(|slot| slot.task.number == number && slot.sequence.length() < position)
        };
        if task.awaits.is_some_and(is_unmet) {
            return true;
        } else if task.needs_prompt_logits() {
            return false;
        }
        let offer = |slot: &Slot| {
            let shared = slot.task.keys().zip(task.keys()).take_while(|(own, other)| own == other).count();
            let shared = shared.min(task.ids.len() - 1);
            let marked = slot.marks.iter().filter(|(at, worth)| *at <= shared && *worth == Worth::Likely);
            let position = if self.snapshots.is_recurrent() { marked.map(|(at, _)| *at).max()? } else { shared };
            let is_coming = position > slot.sequence.length() && self.snapshots.could_hold(position);
            is_coming.then_some((slot.task.number, position))
        };
        let best = self.slots.iter().filter(|slot| slot.reading_since.is_some()).filter_map(offer).max_by_key(|o| o.1);
        let stored = || self.snapshots.find(&task.keys().collect::<Vec<_>>()).length;
        task.awaits = best.filter(|(_, position)| *position >= BULK_PROMPT + stored());
        task.awaits.is_some()
    }

    fn seat(&mut self, mut task: Task, capacity: usize) {
        let (model, now, number) = (self.engine.model(), Instant::now(), task.number);
        let mut sequence = match model.open_with_capacity(capacity) {
            Ok(sequence) => sequence,
            Err(error) => return self.fail_waiting(task, error),
        };
        let keys: Vec<Key> = if task.needs_prompt_logits() { Vec::new() } else { task.keys().collect() };
        let found = match self.snapshots.restore(&keys, model, &mut sequence) {
            Ok(found) => found,
            Err(error) => {
                model.close(sequence);
                return self.fail_waiting(task, error);
            }
        };
        sequence.place(&task.images);
        if task.started.is_none() {
            let reuse = Reuse { prompt: task.prompt, cached: found.length, diverged_at: found.diverged_at };
            task.started = Some((now, found.length));
            self.statistics.cached_tokens += found.length as u64;
            let _ = task.audience.tell(Event::Started(reuse));
        }
        let slot = Slot {
            marks: if self.snapshots.is_recurrent() { marks(&task, found.shared) } else { Vec::new() },
            task,
            sequence,
            share: None,
            reading_since: Some((Instant::now(), found.length)),
            loans: Vec::new(),
            interim: None,
            end: None,
        };
        self.slots.insert(self.slots.partition_point(|other| other.task.number < number), slot);
    }

    /// Answers an error that a job met on its way into a slot.
    fn fail_waiting(&mut self, task: Task, error: dipper_text::Error) {
        let number = task.number;
        self.enqueue(task);
        if let Some(message) = self.recover(error)
            && let Some(index) = self.waiting.iter().position(|task| task.number == number)
            && let Some(mut task) = self.waiting.remove(index)
        {
            task.end(Err(Error::Failed(message)), 0);
        }
    }

    /// Gives more positions to the answers that have used theirs up, the oldest first.
    pub(super) fn widen(&mut self) {
        let mut index = 0;
        while index < self.slots.len() {
            let ((context, free), slot) = (self.room(), &mut self.slots[index]);
            let (capacity, number) = (slot.sequence.capacity(), slot.task.number);
            if slot.task.ids.len() <= capacity {
                index += 1;
            } else if free > 0 {
                let wider = (capacity + GROWTH.max(capacity / 4).min(free)).min(slot.task.most_positions(context));
                if let Err(error) = self.engine.model().grow(&mut slot.sequence, wider) {
                    self.fail(error, |slot| slot.task.number == number);
                }
            } else if let Some(latest) = self.slots.pop_if(|latest| latest.share.is_none()) {
                let task = self.vacate(latest, true);
                self.enqueue(task);
            } else {
                // The latest job is in the middle of a chunk, which is worth waiting for.
                index += 1;
            }
        }
    }

    /// Ends a slot's job. Its listener does not wait for the snapshot.
    pub(super) fn retire(&mut self, index: usize, end: Result<Ending, Error>) {
        let (mut slot, is_sound) = (self.slots.remove(index), end.is_ok());
        self.publish();
        slot.task.end(end, slot.sequence.length());
        self.vacate(slot, is_sound);
    }

    /// Frees a slot's sequence, after a snapshot if its state is sound.
    pub(super) fn vacate(&mut self, mut slot: Slot, is_sound: bool) -> Task {
        if is_sound {
            slot.save(true, &mut self.snapshots, self.engine.model());
        }
        self.engine.model().close(slot.sequence);
        return_freed_memory();
        slot.task
    }
}
