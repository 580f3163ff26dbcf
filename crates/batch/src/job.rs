//! What goes into the scheduler, and what comes out.

use std::fmt;
use std::ops::ControlFlow;
use std::time::Duration;

use dipper_text::Placed;
use dipper_tokens::Sampler;

use crate::Error;

/// Hears of a job, on the scheduler's thread, so it must not block. `Break` ends the answer at an [`Event::Token`], as
/// after a stop string, and means nothing at other events.
pub type Listener = Box<dyn FnMut(Event) -> ControlFlow<()> + Send>;

/// One answer to generate.
pub struct Job {
    /// At least one id.
    pub prompt: Vec<u32>,
    /// The positions at which the prompt's messages end. Later prompts are likely to part from this one there.
    pub boundaries: Vec<usize>,
    /// The prompt's images, in the order of their positions.
    pub images: Vec<Placed>,
    /// It chooses each token.
    pub sampler: Sampler,
    /// The most tokens to generate. With 0 the prompt is only read.
    pub most_tokens: usize,
    /// The ids that end the answer.
    pub end_ids: Vec<u32>,
    /// Whether to send [`Event::PromptLogits`]. The whole prompt is then computed, in steps of its own.
    pub wants_prompt_logits: bool,
    /// Its last event is one [`Event::Finished`] or [`Event::Failed`].
    pub listener: Listener,
}

/// What happens to a job.
#[derive(Clone, Debug)]
pub enum Event<'a> {
    /// It has to wait.
    Queued {
        /// The jobs that wait before it.
        ahead: usize,
    },
    /// It has a slot, and whatever was stored of its prompt has been restored. This comes once, before any token.
    Started(Reuse),
    /// One more layer has read a chunk of its prompt.
    Reading(Progress),
    /// The logits of a position of the prompt. After a device has been replaced the positions start again.
    PromptLogits {
        /// From 0.
        position: usize,
        /// `[vocabulary]`
        logits: &'a [f32],
    },
    /// The next token, unless it is an end token.
    Token {
        /// Its id.
        id: u32,
        /// `[vocabulary]`: what it was chosen from, before penalties and guides.
        logits: &'a [f32],
    },
    /// It has ended.
    Finished(Outcome),
    /// It cannot go on.
    Failed(Error),
}

/// How much of a prompt had been seen before. It displays as a line for the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reuse {
    /// The prompt's tokens.
    pub prompt: usize,
    /// Those that were restored.
    pub cached: usize,
    /// The first position at which it differs from the stored text that is most like it, unless one continues the other.
    pub diverged_at: Option<usize>,
}

impl fmt::Display for Reuse {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} of {} prompt tokens restored", self.cached, self.prompt)?;
        self.diverged_at.map_or(Ok(()), |at| write!(out, "; it parts from an earlier prompt after {at} tokens"))
    }
}

/// How far a prompt has been read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress {
    /// The tokens that are done, restored ones included. A chunk counts by the share of the layers that it has passed.
    pub done: usize,
    /// The prompt's tokens.
    pub total: usize,
    /// The time that the rest will take at the rate so far.
    pub left: Duration,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The model chose this end token.
    EndToken(u32),
    /// The listener said so.
    Stop,
    /// It reached [`Job::most_tokens`].
    Length,
    /// It filled the context.
    Context,
    /// Its [`Ticket`](crate::Ticket) was dropped.
    Cancelled,
}

/// The counts and times of a job that has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outcome {
    /// Why it ended.
    pub ending: Ending,
    /// The prompt's tokens that were restored.
    pub cached: usize,
    /// Those that were computed.
    pub computed: usize,
    /// The answer's tokens, with the end token if one came.
    pub generated: usize,
    /// The time in the queue.
    pub waiting: Duration,
    /// The time from there to the first token.
    pub prefill: Duration,
    /// The time from the first token to the last.
    pub decode: Duration,
}
