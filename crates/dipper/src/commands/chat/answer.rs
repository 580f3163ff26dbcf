//! Has the scheduler answer a conversation, and shows the answer as it comes.

use std::ops::ControlFlow;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, bail};
use dipper_batch::{Ending, Event, Job, Outcome, Progress, Prompt, Reuse, Scheduler};
use dipper_sight::Lens;
use dipper_stream::Reporter;
use dipper_tokens::{ChatFormat, Conversation, Sampler, Sampling, Tokenizer};
use serde_json::json;

use super::interrupt::Interrupt;
use crate::console::{Console, note, print};
use crate::profile::ratio;
use crate::screen::Screen;

/// How soon Ctrl-C is noticed while no token comes.
const GLANCE: Duration = Duration::from_millis(50);
const READING: &str = "reading the prompt";

/// A loaded model, and how it is to answer.
pub struct Assistant {
    pub scheduler: Scheduler,
    pub tokenizer: Tokenizer,
    pub format: ChatFormat,
    /// How it sees images, or why it takes none.
    pub lens: Result<Lens, String>,
    pub sampling: Sampling,
    pub most_tokens: usize,
    pub is_interruptible: bool,
    pub prints_json: bool,
}

/// An [`Event`] that can cross threads.
enum News {
    Started(Reuse),
    Reading(Progress),
    Token(u32),
    End(Result<Outcome, dipper_batch::Error>),
}

impl News {
    fn of(event: Event) -> Option<Self> {
        Some(match event {
            Event::Started(reuse) => Self::Started(reuse),
            Event::Reading(progress) => Self::Reading(progress),
            Event::Token { id, .. } => Self::Token(id),
            Event::Finished(outcome) => Self::End(Ok(outcome)),
            Event::Failed(error) => Self::End(Err(error)),
            Event::Queued { .. } | Event::PromptLogits { .. } => return None,
        })
    }
}

impl Assistant {
    /// Returns whether the answer came to its end. What there is of it is in `screen`, even if it is stopped or fails.
    pub fn answer(&mut self, conversation: &Conversation, screen: &mut Screen) -> Result<bool> {
        let interrupt = self.is_interruptible.then(Interrupt::catch);
        let prompt = Prompt::of(conversation, &self.format, &self.tokenizer, &self.lens)?;
        let (mut reply, (sender, news)) = (self.format.reply(conversation, &[]), mpsc::channel());
        let ticket = self.scheduler.submit(Job {
            sampler: Sampler::new(self.sampling, &prompt.ids)?,
            prompt: prompt.ids,
            boundaries: prompt.boundaries,
            images: prompt.images,
            most_tokens: self.most_tokens,
            end_ids: self.tokenizer.end_ids().to_vec(),
            wants_prompt_logits: false,
            listener: Box::new(move |event| {
                News::of(event).map(|news| sender.send(news));
                ControlFlow::Continue(())
            }),
        })?;
        // So that the same question gets another answer, and a named seed still repeats the whole chat.
        self.sampling.seed = self.sampling.seed.wrapping_add(1);

        let (console, mut reuse) = (Console::default(), Reuse::default());
        let end = loop {
            if interrupt.as_ref().is_some_and(Interrupt::has_come) {
                break None;
            }
            match news.recv_timeout(GLANCE) {
                Ok(News::Started(found)) => reuse = found,
                Ok(News::Reading(Progress { done, total, .. })) => {
                    console.progress(READING, (done - reuse.cached.min(done)) as u64, (total - reuse.cached) as u64);
                }
                Ok(News::Token(id)) => {
                    reply.push(id, &self.tokenizer).into_iter().try_for_each(|piece| screen.take(piece))?
                }
                Ok(News::End(end)) => break Some(end),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!(dipper_batch::Error::Stopped),
            }
        };
        drop(ticket);
        console.progress(READING, 0, 0);
        screen.finish(reply.finish())?;
        let outcome = end.transpose()?;
        match &outcome {
            Some(outcome) => self.report(outcome, reuse, screen)?,
            None => note("stopped"),
        }
        Ok(outcome.is_some())
    }

    fn report(&self, outcome: &Outcome, reuse: Reuse, screen: &Screen) -> Result<()> {
        let Outcome { ending, cached, computed, generated, prefill, decode, .. } = *outcome;
        // The first token comes with the prompt.
        let reading = ratio(computed as f64, prefill.as_secs_f64());
        let writing = ratio(generated.saturating_sub(1) as f64, decode.as_secs_f64());
        let reason = match ending {
            Ending::Context => {
                note("the answer was cut off because the context is full; use /clear, or /save and raise --context");
                "context"
            }
            Ending::Length => "length",
            Ending::EndToken(_) | Ending::Stop | Ending::Cancelled => "stop",
        };
        if self.prints_json {
            return Ok(print(json!({
                "text": screen.text, "reasoning": screen.reasoning, "finish_reason": reason,
                "prompt_tokens": reuse.prompt, "cached_tokens": cached, "output_tokens": generated,
                "prefill_tokens_per_second": reading, "decode_tokens_per_second": writing,
            }))?);
        }
        let writing = if generated > 1 { format!(" at {writing:.2}/s") } else { String::new() };
        note(format_args!(
            "tokens: {cached} restored, {computed} read at {reading:.2}/s, {generated} generated{writing}"
        ));
        Ok(())
    }
}
