//! The shapes of released models, so that `plan` and `bench` need no download.

use dipper_checkpoint::Config;
use serde_json::{Value, json};

use crate::Result;

/// A part of a model: what fits on one machine, at full width.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slice {
    /// Only the first layers.
    pub layers: Option<usize>,
    /// Only this many experts in each layer.
    pub experts: Option<usize>,
    /// Only this many token ids.
    pub vocabulary: Option<usize>,
}

/// The config of a released model, by its short name or its name on the hub, in any letter case.
pub fn config(name: &str, slice: Slice) -> Option<Result<Config>> {
    let config = match name.to_ascii_lowercase().as_str() {
        "kimi-k3" | "moonshotai/kimi-k3" => kimi_k3(slice),
        "granite" | "ibm-granite/granite-3.1-1b-a400m-instruct" => granite(slice),
        _ => return None,
    };
    Some(Config::parse(&config.to_string(), name).map_err(Into::into))
}

fn kimi_k3(slice: Slice) -> Value {
    // Every fourth layer is MLA, and so is the last.
    let kda_layers: Vec<usize> = (1..93usize).filter(|layer| !layer.is_multiple_of(4)).collect();
    let experts = slice.experts.unwrap_or(896);
    json!({
        "model_type": "kimi_k3",
        "text_config": {
            "num_hidden_layers": slice.layers.unwrap_or(93), "hidden_size": 7168, "vocab_size": slice.vocabulary.unwrap_or(163_840),
            "rms_norm_eps": 1e-5, "max_position_embeddings": 1_048_576, "attn_res_block_size": 12,
            "linear_attn_config": {
                "kda_layers": kda_layers, "num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4,
                "gate_lower_bound": -5.0, "use_full_rank_gate": true,
            },
            "num_attention_heads": 96, "q_lora_rank": 1536, "kv_lora_rank": 512, "mla_use_output_gate": true,
            "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
            "hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0,
            "first_k_dense_replace": 1, "intermediate_size": 33_792,
            "num_experts": experts, "num_experts_per_token": experts.min(16), "num_shared_experts": 2,
            "moe_intermediate_size": 3072, "routed_expert_hidden_size": 3584, "latent_moe_use_norm": true,
            "quantization_config": { "format": "mxfp4-pack-quantized" },
        },
    })
}

fn granite(slice: Slice) -> Value {
    let experts = slice.experts.unwrap_or(32);
    json!({
        "model_type": "granitemoe",
        "num_hidden_layers": slice.layers.unwrap_or(24), "hidden_size": 1024, "vocab_size": slice.vocabulary.unwrap_or(49_155),
        "rms_norm_eps": 1e-6, "max_position_embeddings": 131_072, "tie_word_embeddings": true,
        "num_attention_heads": 16, "num_key_value_heads": 8, "rope_theta": 1_500_000.0,
        "num_local_experts": experts, "num_experts_per_tok": experts.min(8), "intermediate_size": 512,
        "attention_multiplier": 0.015_625, "embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0,
    })
}
