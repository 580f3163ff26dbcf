//! The threads that read: each takes one job at a time from its drive.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;
use std::{slice, thread};

use crate::meter::Meter;
use crate::mirror::{Mirror, read_block};
use crate::schedule::{Ending, Job, Part, Route, Schedule};
use crate::{BLOCK, Result, Slot};

static BYTES_READ: AtomicU64 = AtomicU64::new(0);

/// What all of this process's [`Disk`](crate::Disk)s have read, those that are closed included.
pub fn bytes_read() -> u64 {
    BYTES_READ.load(Relaxed)
}

/// What the workers and their clients share.
pub(crate) struct Shared {
    pub state: Mutex<State>,
    pub warn: Arc<dyn Fn(&str) + Send + Sync>,
}

pub(crate) struct State {
    pub schedule: Schedule,
    /// Of all drives together.
    pub meter: Meter,
    pub closing: bool,
}

/// What a job leaves to be done under the lock.
enum Report {
    Read(u64, Ending),
    /// The primary's block is in the buffer, or failed to arrive. The mirror's drive has room booked for the check.
    ReadForCheck {
        request: u64,
        result: Result<()>,
        part: Part,
        replica: usize,
        buffer: Slot,
    },
    Checked(Slot),
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics with this lock")
    }

    /// Changes the schedule, and starts whatever can then start.
    pub fn update(&self, change: impl FnOnce(&mut Schedule)) {
        let schedule = &mut self.lock().schedule;
        change(schedule);
        schedule.dispatch(Instant::now());
        schedule.wake();
    }

    /// Stops using a mirror, with a warning the first time.
    pub fn drop_mirror(&self, mirror: &Mirror, reason: &str) {
        if !mirror.dropped.swap(true, Relaxed) {
            let message = format!("not using the mirror {}: {reason}", mirror.folder.display());
            // Printing panics on a closed pipe, and a worker that died would leave its request waiting for ever.
            let _ = panic::catch_unwind(AssertUnwindSafe(|| (self.warn)(&message)));
        }
    }

    /// The life of one of a drive's workers.
    pub fn work(&self, drive: usize, worker: usize) {
        let mut state = self.lock();
        let wake = state.schedule.drives[drive].wake.clone();
        loop {
            // Taking the next job before waking anyone saves a thread switch for each part.
            let job = state.schedule.drives[drive].ready.pop_front();
            state.schedule.wake();
            let Some(job) = job else {
                if state.closing {
                    return;
                }
                state = wake.wait(state).expect("nothing panics with this lock");
                continue;
            };
            let (bytes, now) = (job.bytes(), Instant::now());
            let deadline = state.schedule.drives[drive].deadline(bytes, now);
            state.schedule.drives[drive].meter.start(now);
            state.meter.start(now);
            drop(state);

            let report = self.run(worker, job);
            thread::sleep(deadline.saturating_duration_since(Instant::now()));

            state = self.lock();
            let now = Instant::now();
            state.meter.finish(now, bytes);
            BYTES_READ.fetch_add(bytes as u64, Relaxed);
            let schedule = &mut state.schedule;
            schedule.drives[drive].meter.finish(now, bytes);
            schedule.drives[drive].load -= 1;
            match report {
                Report::Read(request, ending) => schedule.finish(request, ending),
                Report::ReadForCheck { request, result, part, replica, buffer } => {
                    let mirror = &mut schedule.drives[part.file.replicas[replica].mirror.drive];
                    if result.is_ok() {
                        mirror.ready.push_back(Job::Check { part, replica, buffer });
                    } else {
                        mirror.load -= 1;
                        mirror.buffers.push(buffer);
                    }
                    schedule.finish(request, Ending::Finished(result));
                }
                Report::Checked(buffer) => schedule.drives[drive].buffers.push(buffer),
            }
            schedule.dispatch(now);
        }
    }

    fn run(&self, worker: usize, job: Job) -> Report {
        match job {
            Job::Read { request, part, target, route } => {
                // SAFETY: the part was found to fit when it was submitted, the parts of a request are disjoint, and
                // the schedule keeps the slot to itself until every job on it has reported.
                let target = unsafe { slice::from_raw_parts_mut(target.0, part.length()) };
                self.read(worker, request, part, target, route)
            }
            Job::Check { part, replica, mut buffer } => {
                let replica = &part.file.replicas[replica];
                if let Err(reason) = replica.check(worker, &part.file.primary, part.block(), buffer.as_mut()) {
                    self.drop_mirror(&replica.mirror, &reason);
                }
                Report::Checked(buffer)
            }
        }
    }

    fn read(&self, worker: usize, request: u64, part: Part, target: &mut [u8], route: Route) -> Report {
        let Part { ref file, offset, required, .. } = part;
        match route {
            Route::Primary => {
                Report::Read(request, Ending::Finished(file.primary.read(worker, offset, target, required)))
            }
            Route::PrimaryThenCheck(replica, mut buffer) => {
                let result = read_block(&file.primary, worker, part.block(), buffer.as_mut()).map(|_| {
                    let start = (offset % BLOCK as u64) as usize;
                    target[..required].copy_from_slice(&buffer.as_ref()[start..][..required]);
                });
                Report::ReadForCheck { request, result, part, replica, buffer }
            }
            Route::Replica(replica) => match file.replicas[replica].read(worker, offset, target, required) {
                Ok(()) => Report::Read(request, Ending::Finished(Ok(()))),
                Err(reason) => {
                    self.drop_mirror(&file.replicas[replica].mirror, &reason);
                    Report::Read(request, Ending::Redo(part))
                }
            },
        }
    }
}
