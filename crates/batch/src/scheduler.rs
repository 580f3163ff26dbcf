//! Runs a [`Batch`] on a thread of its own, for callers on any other.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use dipper_stream::system::resident_bytes;

use crate::task::{Door, Task};
use crate::{Batch, Engine, Error, Job, Options, Statistics, Ticket};

/// The main thread's on most systems, since drivers and their compilers are written for that.
const STACK_BYTES: usize = 8 << 20;

/// A model that takes jobs. Dropping it stops it.
pub struct Scheduler {
    door: Arc<Door>,
    /// `None` only wakes the thread.
    inbox: Sender<Option<Task>>,
    is_stopped: Arc<AtomicBool>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// Sets its flag however the thread ends.
struct Farewell(Arc<AtomicBool>);

impl Drop for Farewell {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

impl Scheduler {
    /// Starts the thread, and waits until `load` has loaded the model there.
    pub fn start<Loaded: Engine, Failure: From<Error> + Send + 'static>(
        options: Options,
        load: impl FnOnce() -> Result<Loaded, Failure> + Send + 'static,
    ) -> Result<Self, Failure> {
        let ((inbox, arrivals), (answer, loaded)) = (mpsc::channel(), mpsc::channel());
        let is_stopped = Arc::new(AtomicBool::new(false));
        let farewell = Farewell(is_stopped.clone());
        let run = move || {
            let serve = || {
                let mut engine = load()?;
                let batch = Batch::new(&mut engine, &options)?;
                let _ = answer.send(Ok(batch.door.clone()));
                work(batch, arrivals, farewell);
                Ok(())
            };
            let _ = serve().map_err(|failure: Failure| answer.send(Err(failure)));
        };
        let thread = thread::Builder::new().name("scheduler".into()).stack_size(STACK_BYTES).spawn(run);
        let thread = thread.map_err(|cause| Error::Failed(format!("cannot start a thread: {cause}")))?;
        let door = loaded.recv().map_err(|_| Error::Failed("loading the model was broken off".into()))??;
        Ok(Self { door, inbox, is_stopped, thread: Mutex::new(Some(thread)) })
    }

    /// Accepts a job, or says at once why not.
    pub fn submit(&self, job: Job) -> Result<Ticket, Error> {
        if !self.is_running() {
            return Err(Error::Stopped);
        }
        let (task, ticket) = self.door.accept(job)?;
        // If the thread has ended since, the task is dropped, which tells its listener.
        let _ = self.inbox.send(Some(task));
        Ok(ticket)
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.door.vocabulary
    }

    /// What it is doing. This never waits for a step.
    pub fn statistics(&self) -> Statistics {
        Statistics { resident_bytes: resident_bytes(), ..self.door.statistics() }
    }

    /// Whether it takes jobs: it has not been stopped, and has not lost its model.
    pub fn is_running(&self) -> bool {
        !self.is_stopped.load(Ordering::SeqCst)
    }

    /// Fails all jobs after the layer in hand, keeps what they have read and the use of experts, and waits for that.
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::SeqCst);
        let _ = self.inbox.send(None);
        let mut thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner);
        // A listener may hold the last reference.
        if let Some(thread) = thread.take_if(|thread| thread.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.stop();
    }
}

fn work(mut batch: Batch, arrivals: Receiver<Option<Task>>, farewell: Farewell) {
    while !farewell.0.load(Ordering::SeqCst) && batch.has_model() {
        arrivals.try_iter().flatten().for_each(|task| batch.enqueue(task));
        if !batch.is_idle() {
            batch.turn();
        } else if !farewell.0.load(Ordering::SeqCst) {
            batch.rest();
            let Ok(arrival) = arrivals.recv() else { break };
            arrival.into_iter().for_each(|task| batch.enqueue(task));
        }
    }
    drop((farewell, arrivals));
    batch.stop();
}
