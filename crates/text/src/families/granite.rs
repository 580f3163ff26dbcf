//! IBM's GraniteMoE: grouped-query attention, softmax routing, and four scalar multipliers.
//!
//! Reference: `modeling_granitemoe.py` in transformers.

use dipper_checkpoint::{Config, Result};
use dipper_ops::operations::{Activation, Scoring};
use dipper_stream::{Rounding, StackSpec, Unit};

use super::{Ends, MOST_EXPERTS, MOST_LAYERS, Names, positive, size_up_to};
use crate::Architecture;
use crate::architecture::{Inlet, Layer, Residual};
use crate::parts::{Attention, FeedForward, Gqa, Moe, Rotary, Router};

pub(super) fn read(config: &Config) -> Result<Architecture> {
    config.require("hidden_act", "silu")?;
    config.require("attention_bias", false)?;
    let (hidden, vocabulary) = (config.size("hidden_size")?, config.size("vocab_size")?);
    let head_width = config.optional_size("head_dim")?.unwrap_or(hidden / config.size("num_attention_heads")?);
    if head_width == 0 || !head_width.is_multiple_of(2) {
        return Err(config.refuse("num_attention_heads", "a head must have an even number of channels"));
    }

    let (mut units, mut layers) = (Vec::new(), Vec::new());
    for index in 0..size_up_to(config, "num_hidden_layers", MOST_LAYERS)? {
        let mut names = Names::new(format!("model.layers.{index}."));
        let layer = Layer {
            attention_inlet: Inlet { mix: None, norm: names.norm("input_layernorm", hidden) },
            attention: Attention::Gqa(attention(config, &mut names, hidden, head_width)?),
            feed_forward_inlet: Inlet { mix: None, norm: names.norm("post_attention_layernorm", hidden) },
            feed_forward: FeedForward::Moe(experts(config, &mut names, hidden)?),
        };
        units.push(Unit { state: layer.attention.state(), ..names.unit });
        layers.push(layer);
    }
    let ends = Ends {
        hidden,
        vocabulary,
        tied: config.optional("tie_word_embeddings")?.unwrap_or(false),
        embedding_scale: positive(config, "embedding_multiplier", Some(1.0))?,
        logit_scale: positive(config, "logits_scaling", Some(1.0))?.recip(),
    };
    let (embedding, head) =
        ends.add(&mut units, "", |names| Inlet { mix: None, norm: names.norm("model.norm", hidden) });
    Ok(Architecture {
        family: "GraniteMoE",
        vocabulary,
        longest_context: config.optional_size("max_position_embeddings")?.unwrap_or(2048),
        units,
        hidden,
        epsilon: positive(config, "rms_norm_eps", Some(1e-6))?,
        embedding,
        rotary: Some(Rotary::new(f64::from(rotary_base(config)?), head_width)),
        residual: Residual { scale: positive(config, "residual_multiplier", Some(1.0))?, block: None },
        layers,
        head,
    })
}

/// Older configs have `rope_theta` and `rope_scaling`, newer ones `rope_parameters`.
fn rotary_base(config: &Config) -> Result<f32> {
    let mut base = positive(config, "rope_theta", Some(10_000.0))?;
    for key in ["rope_scaling", "rope_parameters"].into_iter().filter(|key| config.has(key)) {
        let section = config.section(key)?;
        section.require("rope_type", "default")?;
        section.require("type", "default")?;
        section.require("partial_rotary_factor", 1)?;
        base = positive(&section, "rope_theta", Some(base))?;
    }
    Ok(base)
}

fn attention(config: &Config, names: &mut Names, hidden: usize, head_width: usize) -> Result<Gqa> {
    let heads = config.size("num_attention_heads")?;
    let key_heads = config.optional_size("num_key_value_heads")?.unwrap_or(heads);
    if !heads.is_multiple_of(key_heads) {
        return Err(config.refuse("num_key_value_heads", "it must divide num_attention_heads"));
    }
    Ok(Gqa {
        heads,
        key_heads,
        head_width,
        scale: positive(config, "attention_multiplier", Some(1.0))?,
        query: names.matrix("self_attn.q_proj", heads * head_width, hidden),
        key: names.matrix("self_attn.k_proj", key_heads * head_width, hidden),
        value: names.matrix("self_attn.v_proj", key_heads * head_width, hidden),
        output: names.matrix("self_attn.o_proj", hidden, heads * head_width),
    })
}

fn experts(config: &Config, names: &mut Names, hidden: usize) -> Result<Moe> {
    let (count, inner) = (size_up_to(config, "num_local_experts", MOST_EXPERTS)?, config.size("intermediate_size")?);
    // All experts are in two tensors; in the first, each one's gate rows come before its up rows.
    let cut = |name: &str, [rows, columns]: [usize; 2], first_row, cut_rows| StackSpec {
        shape: vec![count, rows, columns],
        count,
        first_row,
        row_step: rows,
        ..names.spec(name, cut_rows, columns, Rounding::Any)
    };
    names.unit.experts = Some([
        cut("block_sparse_moe.input_linear", [2 * inner, hidden], 0, inner),
        cut("block_sparse_moe.input_linear", [2 * inner, hidden], inner, inner),
        cut("block_sparse_moe.output_linear", [hidden, inner], 0, hidden),
    ]);
    // A softmax over the chosen logits is the softmax over all of them, renormalised.
    let router = Router {
        experts: count,
        chosen: size_up_to(config, "num_experts_per_tok", count)?,
        scoring: Scoring::Softmax,
        renormalise: true,
        scale: 1.0,
        matrix: names.precise_matrix("block_sparse_moe.router.layer", count, hidden),
        bias: None,
    };
    Ok(Moe { router, width: hidden, inner, activation: Activation::Silu, latent: None, shared: None })
}
