//! The settings of the sampler.

use std::path::Path;

use crate::settings::{GENERATION_CONFIG, MODEL_CONFIG, optional_config};
use crate::{Error, Result};

/// How the next token is chosen. The steps apply in this order: penalties, temperature, top-k, top-p, min-p.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits. 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 is off.
    pub top_k: usize,
    /// Keeps the fewest of the likeliest tokens whose probabilities add up to this. 1 is off.
    pub top_p: f32,
    /// Drops tokens less likely than this share of the likeliest. 0 is off.
    pub min_p: f32,
    /// Divides the positive logit, or multiplies the negative one, of each token in the prompt or the reply. 1 is off.
    pub repetition_penalty: f32,
    /// Is taken from the logit of each token in the reply so far.
    pub presence_penalty: f32,
    /// Is taken from a token's logit once for each time that it is in the reply so far.
    pub frequency_penalty: f32,
    /// The same seed and logits give the same ids on every platform and in every release.
    pub seed: u64,
}

impl Default for Sampling {
    /// Draws from the model's own distribution.
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: 0,
        }
    }
}

impl Sampling {
    /// What the model's `generation_config.json` asks for. Where it is silent, top-p is 0.95 and the temperature is 1
    /// for Kimi K3 and K3.1, and 0.7 for other models.
    pub fn recommended(folder: &Path) -> Result<Self> {
        let model = optional_config(folder, MODEL_CONFIG)?;
        let is_k3 = matches!(model.json()["model_type"].as_str(), Some("kimi_k3" | "kimi_k31"));
        let config = optional_config(folder, GENERATION_CONFIG)?;
        let number = |key, otherwise: f32| config.optional(key).map(|found| found.unwrap_or(otherwise));
        let greedy = config.optional("do_sample")? == Some(false);
        let sampling = Self {
            temperature: if greedy { 0.0 } else { number("temperature", if is_k3 { 1.0 } else { 0.7 })? },
            // Some publishers write -1 for off.
            top_k: config.optional::<i64>("top_k")?.and_then(|count| count.try_into().ok()).unwrap_or(0),
            top_p: number("top_p", 0.95)?,
            min_p: number("min_p", 0.0)?,
            repetition_penalty: number("repetition_penalty", 1.0)?,
            presence_penalty: number("presence_penalty", 0.0)?,
            frequency_penalty: number("frequency_penalty", 0.0)?,
            seed: 0,
        };
        sampling.check().map_err(|error| Error::file(&folder.join(GENERATION_CONFIG), error.to_string()))?;
        Ok(sampling)
    }

    pub(super) fn check(&self) -> Result<()> {
        let rules = [
            ("temperature", self.temperature, 0.0..=f32::MAX, "a finite number, 0 or more"),
            ("top_p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("repetition_penalty", self.repetition_penalty, f32::MIN_POSITIVE..=f32::MAX, "a finite number above 0"),
            ("presence_penalty", self.presence_penalty, f32::MIN..=f32::MAX, "a finite number"),
            ("frequency_penalty", self.frequency_penalty, f32::MIN..=f32::MAX, "a finite number"),
        ];
        match rules.into_iter().find(|(_, value, range, _)| !range.contains(value)) {
            Some((name, value, _, allowed)) => Err(Error::Setting { name, value: value.to_string(), allowed }),
            None => Ok(()),
        }
    }
}
