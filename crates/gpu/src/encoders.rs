//! Turns recorded commands into the driver's on other threads.
//!
//! That takes wgpu longer than recording them, and the device is idle until a step is submitted.

use std::sync::mpsc::{Receiver, Sender, channel};

use dipper_ops::{Error, Result};
use wgpu::{CommandBuffer, CommandEncoder};

/// Enough to keep up with the thread that records.
const THREADS: usize = 3;

/// Threads that take encoders in turn. They sleep while they have none, and end when this is dropped.
pub struct Encoders {
    threads: Vec<(Sender<CommandEncoder>, Receiver<CommandBuffer>)>,
    started: usize,
}

impl Encoders {
    pub fn new() -> Result<Self> {
        let spawn = |_| {
            let ((to_thread, encoders), (from_thread, buffers)) = (channel::<CommandEncoder>(), channel());
            let work = move || encoders.into_iter().try_for_each(|encoder| from_thread.send(encoder.finish()).ok());
            match std::thread::Builder::new().name("dipper-encoder".into()).spawn(work) {
                Ok(_) => Ok((to_thread, buffers)),
                Err(error) => Err(Error::Unavailable(format!("cannot start a thread for the GPU: {error}"))),
            }
        };
        Ok(Self { threads: (0..THREADS).map(spawn).collect::<Result<_>>()?, started: 0 })
    }

    pub fn start(&mut self, encoder: CommandEncoder) {
        // A thread that has died shows in `collect`.
        let _ = self.threads[self.started % THREADS].0.send(encoder);
        self.started += 1;
    }

    /// The command buffers of the encoders that were started, in order, unless a thread has died.
    pub fn collect(&mut self) -> Option<Vec<CommandBuffer>> {
        (0..std::mem::take(&mut self.started)).map(|index| self.threads[index % THREADS].1.recv().ok()).collect()
    }
}
