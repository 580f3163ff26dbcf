//! A job that has been accepted, and the door that it came in by.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use dipper_text::Error::UnknownToken;
use dipper_text::Placed;
use dipper_tokens::Sampler;

use crate::snapshots::Key;
use crate::{Ending, Error, Event, Job, Listener, Outcome, Statistics};

/// Keeps a job alive: dropping it cancels the job. A chunk that is under way is still finished and kept.
#[derive(Debug)]
#[must_use = "dropping a ticket cancels its job"]
pub struct Ticket(Arc<AtomicBool>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// What other threads share with the one that runs the model.
pub(crate) struct Door {
    pub vocabulary: usize,
    queue: usize,
    statistics: Mutex<Statistics>,
    /// The jobs that have been accepted and have not ended.
    open_jobs: AtomicUsize,
    next_number: AtomicU64,
}

impl Door {
    pub fn new(vocabulary: usize, queue: usize) -> Arc<Self> {
        let (statistics, open_jobs, next_number) = Default::default();
        Arc::new(Self { vocabulary, queue, statistics, open_jobs, next_number })
    }

    pub fn publish(&self, statistics: Statistics) {
        *self.statistics.lock().unwrap_or_else(PoisonError::into_inner) = statistics;
    }

    pub fn statistics(&self) -> Statistics {
        let published = *self.statistics.lock().unwrap_or_else(PoisonError::into_inner);
        let open_jobs = self.open_jobs.load(Ordering::SeqCst);
        let running = published.running.min(open_jobs);
        Statistics { running, waiting: open_jobs - running, ..published }
    }

    /// Accepts a job, or says at once why not.
    pub fn accept(self: &Arc<Self>, job: Job) -> Result<(Task, Ticket), Error> {
        let Job { prompt, mut boundaries, images, sampler, most_tokens, end_ids, wants_prompt_logits, listener } = job;
        let (Statistics { context, slots, .. }, vocabulary) = (self.statistics(), self.vocabulary);
        if prompt.is_empty() {
            return Err(Error::Prompt("the prompt has no tokens; give some other text".into()));
        } else if let Some(&id) = prompt.iter().find(|id| **id as usize >= vocabulary) {
            return Err(Error::Prompt(UnknownToken { id, vocabulary }.to_string()));
        } else if prompt.len() > context {
            return Err(Error::TooLong { tokens: prompt.len(), context });
        }
        // Here a damaged file fails only its own job, and not all that share a step with it.
        images.iter().try_for_each(|placed| placed.image.check()).map_err(|error| Error::Prompt(error.to_string()))?;
        let one_more = |jobs: usize| (jobs < slots.saturating_add(self.queue)).then_some(jobs + 1);
        if self.open_jobs.fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more).is_err() {
            return Err(Error::Full { waiting: self.queue });
        }
        boundaries.retain(|position| (1..prompt.len()).contains(position));
        boundaries.sort_unstable();
        let is_cancelled = Arc::new(AtomicBool::new(false));
        let task = Task {
            number: self.next_number.fetch_add(1, Ordering::SeqCst),
            prompt: prompt.len(),
            ids: prompt,
            boundaries,
            images,
            sampler,
            most_tokens,
            end_ids,
            wants_prompt_logits,
            audience: Audience { listener: Some(listener), is_cancelled: is_cancelled.clone(), door: self.clone() },
            knows_it_waits: false,
            awaits: None,
            arrived: Instant::now(),
            started: None,
            first_token: None,
        };
        Ok((task, Ticket(is_cancelled)))
    }
}

/// A job's listener. However the job goes, it hears of exactly one end.
pub(crate) struct Audience {
    /// None after the end.
    listener: Option<Listener>,
    is_cancelled: Arc<AtomicBool>,
    door: Arc<Door>,
}

impl Audience {
    pub fn has_left(&self) -> bool {
        self.is_cancelled.load(Ordering::SeqCst)
    }

    /// A listener that panics takes only its own job with it.
    pub fn tell(&mut self, event: Event) -> ControlFlow<()> {
        let Some(listener) = &mut self.listener else { return ControlFlow::Break(()) };
        catch_unwind(AssertUnwindSafe(|| listener(event))).unwrap_or_else(|_| {
            self.is_cancelled.store(true, Ordering::SeqCst);
            ControlFlow::Continue(())
        })
    }

    /// The job's place is given up first, so that whoever hears of the end can send the next.
    fn tell_last(&mut self, event: Event) {
        if self.listener.is_some() {
            self.door.open_jobs.fetch_sub(1, Ordering::SeqCst);
            let _ = self.tell(event);
            self.listener = None;
        }
    }
}

impl Drop for Audience {
    fn drop(&mut self) {
        self.tell_last(Event::Failed(Error::Stopped));
    }
}

/// A job, with all that it takes to go on in a new sequence.
pub(crate) struct Task {
    /// Its place in the order of arrival.
    pub number: u64,
    /// The prompt, then the answer so far.
    pub ids: Vec<u32>,
    /// The prompt's length.
    pub prompt: usize,
    /// In ascending order, and within the prompt.
    pub boundaries: Vec<usize>,
    pub images: Vec<Placed>,
    sampler: Sampler,
    pub most_tokens: usize,
    end_ids: Vec<u32>,
    wants_prompt_logits: bool,
    pub audience: Audience,
    pub knows_it_waits: bool,
    /// A running job that begins like this one, and the position up to which it will have done this one's work.
    pub awaits: Option<(u64, usize)>,
    arrived: Instant,
    /// When it first had a slot, and the tokens that were restored then.
    pub started: Option<(Instant, usize)>,
    first_token: Option<Instant>,
}

impl Task {
    /// What stands at each position.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        let mut images = self.images.iter().map(|placed| (placed.positions(), placed.image.digest())).peekable();
        self.ids.iter().enumerate().map(move |(position, id)| {
            images.next_if(|(positions, _)| positions.end == position);
            match images.peek() {
                Some((positions, digest)) if positions.contains(&position) => Key::image(digest),
                _ => Key::token(*id),
            }
        })
    }

    pub fn needs_prompt_logits(&self) -> bool {
        self.wants_prompt_logits && self.ids.len() == self.prompt
    }

    /// The positions that it can come to need. The last token is never read.
    pub fn most_positions(&self, context: usize) -> usize {
        self.prompt.saturating_add(self.most_tokens.saturating_sub(1)).min(context)
    }

    /// Chooses the next token and tells of it. Returns why the answer ends there, if it does.
    pub fn answer(&mut self, logits: &[f32], context: usize) -> dipper_tokens::Result<Option<Ending>> {
        let id = self.sampler.sample(logits)?;
        self.first_token.get_or_insert_with(Instant::now);
        if self.most_tokens == 0 {
            return Ok(Some(Ending::Length));
        }
        self.ids.push(id);
        Ok(if self.end_ids.contains(&id) {
            Some(Ending::EndToken(id))
        } else if self.audience.tell(Event::Token { id, logits }).is_break() {
            Some(Ending::Stop)
        } else if self.ids.len() - self.prompt == self.most_tokens {
            Some(Ending::Length)
        } else {
            (self.ids.len() > context).then_some(Ending::Context)
        })
    }

    /// Tells of the end, which came with `length` tokens read.
    pub fn end(&mut self, end: Result<Ending, Error>, length: usize) {
        let now = Instant::now();
        let ((started, cached), first_token) = (self.started.unwrap_or((now, 0)), self.first_token.unwrap_or(now));
        let outcome = |ending| Outcome {
            ending,
            cached,
            computed: self.first_token.map_or(length, |_| self.prompt).saturating_sub(cached),
            generated: self.ids.len() - self.prompt,
            waiting: started - self.arrived,
            prefill: first_token - started,
            decode: now - first_token,
        };
        let event = end.map(outcome).map_or_else(Event::Failed, Event::Finished);
        self.audience.tell_last(event);
    }
}
