//! What OpenAI's two APIs of completions share: replies made of choices.

use serde_json::{Value, json};

use super::delivery::Frames;
use super::transcript::{Finish, Step, Transcript};
use crate::error::{Dialect, Result};
use crate::fields::Fields;

/// The form of a stream.
pub struct Chunks {
    object: &'static str,
    has_usage: bool,
}

impl Chunks {
    pub fn read(body: &mut Fields, object: &'static str) -> Result<Self> {
        body.only("n", 1.into())?;
        body.only("logit_bias", json!({}))?;
        let mut options = body.object("stream_options")?;
        let has_usage = options.or_default("include_usage")?;
        options.ignore(&["include_obfuscation"]);
        options.finish()?;
        Ok(Self { object, has_usage })
    }

    /// Writes the step's choice, if it has one, and whatever else the step calls for.
    pub fn write(&self, choice: Option<Value>, step: Step, transcript: &Transcript, frames: &mut Frames) {
        if choice.is_some() {
            frames.data(envelope(self.object, transcript, choice, None));
        }
        match step {
            Step::Wait => frames.comment(),
            Step::Fail(error) => frames.data(error.body(Dialect::OpenAi)),
            Step::Finish(finish) => {
                if self.has_usage {
                    frames.data(envelope(self.object, transcript, None, Some(finish)));
                }
                frames.data("[DONE]");
            }
            _ => {}
        }
    }
}

/// A whole reply or a chunk, with usage if there is a `finish`.
pub fn envelope(object: &str, transcript: &Transcript, choice: Option<Value>, finish: Option<&Finish>) -> Value {
    let Transcript { id, created, model, prompt_tokens, .. } = transcript;
    let mut reply = json!({"id": id, "object": object, "created": created, "model": model});
    reply["choices"] = choice.into_iter().collect();
    if let Some(finish) = finish {
        reply["usage"] = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": finish.generated_tokens,
            "total_tokens": prompt_tokens + finish.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": finish.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
        });
    }
    reply
}

pub fn finish_reason(transcript: &Transcript, finish: &Finish) -> &'static str {
    match transcript.calls().next() {
        _ if finish.is_cut_off() => "length",
        Some(_) => "tool_calls",
        None => "stop",
    }
}
