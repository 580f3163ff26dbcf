//! Reads how a config turns positions into angles: plainly, slowed down, or by YaRN (Peng et al., arXiv:2309.00071).
//!
//! Reference: `modeling_rope_utils.py` in transformers.

use std::f64::consts::TAU;

use dipper_checkpoint::{Config, Result};

use super::positive;
use crate::parts::Rotary;

pub(super) struct Positions {
    pub rotary: Rotary,
    pub longest_context: usize,
    /// YaRN's factor of the scores, which only MLA applies.
    pub score_gain: f32,
}

impl Positions {
    /// For `width` turned channels. `usual_context` is the family's default for `max_position_embeddings`.
    pub fn read(config: &Config, width: usize, usual_context: usize) -> Result<Self> {
        // Older configs have `rope_theta` and `rope_scaling`, newer ones `rope_parameters`. Users add the older key to
        // newer files, so it wins.
        let is_given =
            |key: &&str| config.has(key) && config.json()[key].as_object().is_none_or(|keys| !keys.is_empty());
        let section = ["rope_scaling", "rope_parameters"].into_iter().find(is_given).map(|key| config.section(key));
        let section = section.transpose()?;
        let mut base = positive(config, "rope_theta", Some(10_000.0))?;
        for holder in [config].into_iter().chain(&section) {
            holder.require("partial_rotary_factor", 1)?;
            base = positive(holder, "rope_theta", Some(base))?;
        }
        let frequency = |pair| 1.0 / f64::from(base).powf(f64::from((2 * pair) as f32 / width as f32)) as f32;
        let mut positions = Self {
            rotary: Rotary { frequencies: (0..width / 2).map(frequency).collect(), gain: 1.0 },
            longest_context: config.optional_size("max_position_embeddings")?.unwrap_or(usual_context),
            score_gain: 1.0,
        };
        let Some(section) = section else { return Ok(positions) };
        if let Some(key) = ["full_attention", "sliding_attention"].into_iter().find(|key| section.has(key)) {
            return Err(section.refuse(key, "Dipper gives all layers the same angles"));
        }
        let kind = if section.has("rope_type") { "rope_type" } else { "type" };
        match section.optional::<String>(kind)?.as_deref() {
            None | Some("default") => {}
            Some("linear") => {
                section.require("mscale_all_dim", 0)?;
                let factor = positive(&section, "factor", None)?;
                positions.rotary.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            }
            Some("yarn") => positions.stretch(config, &section, f64::from(base))?,
            Some(_) => return Err(section.refuse(kind, "Dipper runs default, linear and yarn")),
        }
        Ok(positions)
    }

    /// YaRN leaves the channels that turn often in the original context, slows those that do not, and blends between.
    fn stretch(&mut self, config: &Config, yarn: &Config, base: f64) -> Result<()> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let original =
            config.optional_size(ORIGINAL)?.or(yarn.optional_size(ORIGINAL)?).unwrap_or(self.longest_context);
        let factor = positive(yarn, "factor", Some(self.longest_context as f32 / original as f32))?;
        // Zero stands for a key's default.
        let number = |key: &str| match yarn.optional::<f32>(key)? {
            None | Some(0.0) => Ok(None),
            Some(_) => positive(yarn, key, None).map(|value| Some(f64::from(value))),
        };
        if base <= 1.0 {
            return Err(yarn.refuse("rope_theta", "YaRN needs a base above 1"));
        }

        let width = self.rotary.head_width() as f64;
        let pair_that_turns = |turns: f64| width * (original as f64 / (turns * TAU)).ln() / (2.0 * base.ln());
        let mut low = pair_that_turns(number("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_that_turns(number("beta_slow")?.unwrap_or(1.0));
        if yarn.optional("truncate")?.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(width - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        for (pair, frequency) in self.rotary.frequencies.iter_mut().enumerate() {
            let slowed = ((pair as f64 - low) / span).clamp(0.0, 1.0) as f32;
            *frequency = *frequency / factor * slowed + *frequency * (1.0 - slowed);
        }

        let gain = |weight: f64| 1.0 + 0.1 * weight * f64::from(factor).ln().max(0.0);
        let (turned, all) = (number("mscale")?, number("mscale_all_dim")?);
        let usual = turned.zip(all).map_or(gain(1.0), |(turned, all)| gain(turned) / gain(all));
        self.rotary.gain = positive(yarn, "attention_factor", Some(usual as f32))?;
        self.score_gain = all.map_or(1.0, |all| gain(all).powi(2) as f32);
        // Qwen's users add YaRN without raising `max_position_embeddings`.
        self.longest_context = self.longest_context.max(((original as f32 * factor) as usize).min(1 << 24));
        Ok(())
    }
}
