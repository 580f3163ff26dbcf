//! `/health`, and `/metrics` in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use dipper_batch::Statistics;
use serde_json::json;

use crate::Shared;
use crate::body::json_reply;
use crate::error::{ApiError, Result};
use crate::video::Usage;

/// The upper bounds of the histogram, which spans a small model's cached prompt and a large one's first.
const FIRST_TOKEN_SECONDS: [f64; 9] = [0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0];

/// What the server counts beside the scheduler.
#[derive(Clone, Default)]
pub struct Metrics(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    /// By status.
    replies: BTreeMap<u16, u64>,
    /// By how they ended.
    generations: BTreeMap<&'static str, u64>,
    /// By bound: the first tokens that came within it.
    first_tokens_within: [u64; FIRST_TOKEN_SECONDS.len()],
    first_tokens: u64,
    first_token_seconds: f64,
}

impl Metrics {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count_reply(&self, status: StatusCode) {
        *self.counts().replies.entry(status.as_u16()).or_default() += 1;
    }

    pub fn count_generation(&self, ending: &'static str) {
        *self.counts().generations.entry(ending).or_default() += 1;
    }

    pub fn count_first_token(&self, wait: Duration) {
        let (mut counts, seconds) = (self.counts(), wait.as_secs_f64());
        for (count, bound) in counts.first_tokens_within.iter_mut().zip(FIRST_TOKEN_SECONDS) {
            *count += u64::from(seconds <= bound);
        }
        counts.first_tokens += 1;
        counts.first_token_seconds += seconds;
    }

    fn write(&self, page: &mut Page) {
        let counts = self.counts();
        let replies = counts.replies.iter().map(|(status, &count)| (format!("{{status=\"{status}\"}}"), count as f64));
        page.family("http_responses_total", "counter", "Responses, by status.", replies);
        let endings = counts.generations.iter().map(|(name, &count)| (format!("{{ending=\"{name}\"}}"), count as f64));
        page.family("generations_total", "counter", "Replies of the text model, by how they ended.", endings);

        let (all, within) = (counts.first_tokens as f64, counts.first_tokens_within.map(|count| count as f64));
        let buckets = FIRST_TOKEN_SECONDS.map(|bound| format!("_bucket{{le=\"{bound}\"}}")).into_iter().zip(within);
        let totals = [("_bucket{le=\"+Inf\"}", all), ("_sum", counts.first_token_seconds), ("_count", all)];
        let samples = buckets.chain(totals.map(|(suffix, value)| (suffix.to_owned(), value)));
        page.family("first_token_seconds", "histogram", "The time from joining the queue to the first token.", samples);
    }
}

#[derive(Default)]
struct Page(String);

impl Page {
    /// Each sample has what follows the family's name, and its value.
    fn family(&mut self, name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) {
        self.0 += &format!("# HELP dipper_{name} {help}\n# TYPE dipper_{name} {kind}\n");
        self.0.extend(samples.into_iter().map(|(suffix, value)| format!("dipper_{name}{suffix} {value}\n")));
    }

    fn scheduler(&mut self, now: &Statistics) {
        let values = [
            ("requests_running", now.running as f64, "Requests that have a slot."),
            ("requests_waiting", now.waiting as f64, "Requests in the queue."),
            ("slots", now.slots as f64, "The most requests that run at once."),
            ("context_tokens", now.context as f64, "The most tokens of one request."),
            ("memory_bytes", now.resident_bytes as f64, "What the process holds in RAM."),
            ("memory_planned_bytes", now.planned_bytes as f64, "What the plan allows in RAM."),
            ("gpu_memory_bytes", now.gpu_bytes as f64, "What the GPU holds."),
            ("gpu_memory_planned_bytes", now.planned_gpu_bytes as f64, "What the plan allows on the GPU."),
            ("snapshot_memory_bytes", now.snapshot_bytes as f64, "Snapshots in RAM."),
            ("snapshot_disk_bytes", now.snapshot_disk_bytes as f64, "Snapshots on disk."),
            ("steps_total", now.steps as f64, "Passes through the model."),
            ("prompt_cached_tokens_total", now.cached_tokens as f64, "Prompt tokens that were restored."),
            ("prompt_computed_tokens_total", now.computed_tokens as f64, "Prompt tokens that were computed."),
            ("generated_tokens_total", now.generated_tokens as f64, "Tokens that were generated."),
            ("expert_requests_total", now.expert_requests as f64, "Streamed experts that were asked for."),
            ("expert_hits_total", now.expert_hits as f64, "Streamed experts that a cache had."),
            ("disk_read_bytes_total", now.disk_bytes as f64, "Weights that were streamed from disk."),
            ("disk_busy_seconds_total", now.disk_busy_seconds, "The time for which the drives were reading."),
        ];
        for (name, value, help) in values {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            self.family(name, kind, help, [(String::new(), value)]);
        }
    }
}

pub async fn report(State(shared): State<Arc<Shared>>) -> Response {
    let mut page = Page::default();
    shared.metrics.write(&mut page);
    let mut now = shared.text.as_ref().map(|model| model.generator.statistics()).unwrap_or_default();
    if let Some(videos) = &shared.video {
        let Usage { resident_bytes, planned_bytes, disk_bytes } = videos.jobs.model.maker.usage();
        now = Statistics { resident_bytes, planned_bytes, disk_bytes, ..now };
        let [running, waiting] = videos.jobs.counts().map(|count| [(String::new(), count as f64)]);
        page.family("videos_running", "gauge", "Clips that are being made.", running);
        page.family("videos_waiting", "gauge", "Clips in the queue.", waiting);
    }
    page.scheduler(&now);
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.0).into_response()
}

pub async fn health(State(shared): State<Arc<Shared>>) -> Result<Response> {
    if shared.text.as_ref().is_some_and(|model| !model.generator.is_running()) {
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the text model has stopped; see the server's log"));
    }
    Ok(json_reply(&json!({"status": "ok"})))
}
