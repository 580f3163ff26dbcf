//! Points in the kernels' stream: the marks that the host waits for, and the times of operations.

use std::collections::VecDeque;

use dipper_ops::{Counters, Mark, Result};

use crate::Cuda;
use crate::driver::{Event, Stream};

#[derive(Default)]
pub struct Timer {
    /// The marks that nobody has waited for, and the number of those before them.
    marks: VecDeque<Event>,
    passed: u64,
    /// Each operation's name, start and end.
    spans: Vec<(&'static str, Event, Event)>,
    /// The same for parts that are counted on their own, with the name of the operation that they lie in.
    parts: Vec<([&'static str; 2], Event, Event)>,
}

impl Timer {
    pub fn mark(&mut self, stream: &Stream) -> Result<Mark> {
        self.marks.push_back(Event::after(stream, false)?);
        Ok(Mark(self.passed + self.marks.len() as u64))
    }

    pub fn wait(&mut self, Mark(count): Mark) -> Result<()> {
        let due = (count.saturating_sub(self.passed) as usize).min(self.marks.len());
        self.passed += due as u64;
        self.marks.drain(..due).next_back().map_or(Ok(()), |mark| mark.wait())
    }

    pub fn start(&self, stream: &Stream) -> Result<Event> {
        Event::after(stream, true)
    }

    pub fn stop(&mut self, operation: &'static str, start: Event, stream: &Stream) -> Result<()> {
        self.spans.push((operation, start, Event::after(stream, true)?));
        Ok(())
    }

    /// Adds up the times. The stream must be done.
    pub fn collect(&mut self, counters: &mut Counters) -> Result<()> {
        self.passed += self.marks.drain(..).len() as u64;
        for ([name, whole], start, end) in self.parts.drain(..) {
            let seconds = end.seconds_since(&start)?;
            counters.add_time(name, seconds);
            counters.add_time(whole, -seconds);
        }
        self.spans.drain(..).try_for_each(|(name, start, end)| {
            end.seconds_since(&start).map(|seconds| counters.add_time(name, seconds))
        })
    }
}

impl Cuda {
    /// Launches a part of the operation `whole`, which a profile shows under its own `name` instead.
    pub(crate) fn time_apart(
        &mut self,
        name: &'static str,
        whole: &'static str,
        launch: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let start = self.options.profile.then(|| self.timer.start(&self.stream)).transpose()?;
        launch(self)?;
        self.counters.operations.entry(name).or_default().calls += 1;
        if let Some(start) = start {
            self.timer.parts.push(([name, whole], start, Event::after(&self.stream, true)?));
        }
        Ok(())
    }
}
