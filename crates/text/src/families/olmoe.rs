//! Ai2's OLMoE (arXiv:2409.02060): queries and keys are normalised across all heads, and may be clipped.
//!
//! Reference: `modeling_olmoe.py` in transformers.

use dipper_checkpoint::{Config, Result};

use super::{Positions, common, positive};
use crate::Architecture;
use crate::parts::{Attention, FeedForward, Gqa, QueryKeyNorms};

pub(super) fn read(config: &Config) -> Result<Architecture> {
    if config.has("sliding_window") {
        return Err(config.refuse("sliding_window", "Dipper attends to all positions"));
    }
    let epsilon = positive(config, "rms_norm_eps", Some(1e-5))?;
    let limit = config.has("clip_qkv").then(|| positive(config, "clip_qkv", None)).transpose()?;
    let positions = Positions::read(config, common::head_width(config)?, 4096)?;
    common::decoder("OLMoE", config, epsilon, positions, |_, names| {
        let gqa = common::gqa(config, names)?;
        let weights = [("self_attn.q_norm", gqa.heads), ("self_attn.k_norm", gqa.key_heads)]
            .map(|(name, heads)| names.norm(name, heads * gqa.head_width));
        let moe = common::moe(config, names, &["num_experts", "num_local_experts"], config.size("intermediate_size")?)?;
        Ok((
            Attention::Gqa(Gqa { norms: Some(QueryKeyNorms { weights, epsilon }), limit, ..gqa }),
            FeedForward::Moe(moe),
        ))
    })
}
