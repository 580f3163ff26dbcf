//! Log-probabilities.

use dipper_tokens::{Tokenizer, log_probabilities};
use serde_json::{Value, json};

/// A token with its log-probability under the model, before penalties, temperature and guides.
#[derive(Clone)]
pub struct Candidate {
    pub bytes: Box<[u8]>,
    /// None for a prompt's first token, which nothing predicts.
    pub log_probability: Option<f32>,
}

/// The token at one position, and the likeliest ones there.
#[derive(Clone)]
pub struct Odds {
    pub chosen: Candidate,
    pub likeliest: Vec<Candidate>,
}

impl Candidate {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }

    fn json(&self) -> Value {
        json!({"token": self.text(), "logprob": self.log_probability, "bytes": self.bytes})
    }
}

impl Odds {
    pub fn new(logits: &[f32], id: u32, alternatives: usize, tokenizer: &Tokenizer) -> Self {
        // JSON has no infinity, and OpenAI writes this in its place.
        const IMPOSSIBLE: f32 = -9999.0;
        let candidate = |(id, value): (u32, f32)| Candidate {
            bytes: tokenizer.bytes_of(id).into(),
            log_probability: Some(value.max(IMPOSSIBLE)),
        };
        let (chosen, likeliest) = log_probabilities(logits, id, alternatives);
        Self { chosen: candidate((id, chosen)), likeliest: likeliest.into_iter().map(candidate).collect() }
    }

    pub fn unpredicted(id: u32, tokenizer: &Tokenizer) -> Self {
        Self {
            chosen: Candidate { bytes: tokenizer.bytes_of(id).into(), log_probability: None },
            likeliest: Vec::new(),
        }
    }
}

/// The list that the chat and the responses APIs share.
pub fn list<'a>(odds: impl IntoIterator<Item = &'a Odds>) -> Value {
    let entry = |odds: &Odds| {
        let mut entry = odds.chosen.json();
        entry["top_logprobs"] = odds.likeliest.iter().map(Candidate::json).collect();
        entry
    };
    odds.into_iter().map(entry).collect()
}
