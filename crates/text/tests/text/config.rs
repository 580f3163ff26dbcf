//! Configs and weights that do not belong together, or that ask for another model.

use serde_json::{Value, json};

use crate::rig::{Rig, copy_of, fixture, greedy};

/// A copy of a fixture with values set at JSON pointers.
fn edited(name: &str, edits: &[(&str, Value)]) -> tempfile::TempDir {
    let copy = copy_of(name);
    let path = copy.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    for (pointer, value) in edits {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        config.pointer_mut(parent).unwrap()[key] = value.clone();
    }
    std::fs::write(path, config.to_string()).unwrap();
    copy
}

#[test]
fn each_refusal_names_the_key_or_the_tensor() {
    for (name, pointer, value, named) in [
        ("k3", "/model_type", json!("llama"), "llama"),
        ("k3", "/text_config/num_expert_group", json!(8), "num_expert_group"),
        ("k3", "/text_config/mla_use_nope", json!(false), "mla_use_nope"),
        ("k3", "/text_config/index_topk", json!(2048), "index_topk"),
        ("k3", "/text_config/hidden_act", json!("gelu"), "hidden_act"),
        ("k3", "/text_config/num_experts_per_token", json!(999), "num_experts_per_token"),
        ("k3", "/text_config/num_hidden_layers", json!(1_000_000), "num_hidden_layers"),
        ("k3", "/text_config/rms_norm_eps", json!(-1), "rms_norm_eps"),
        ("k3", "/text_config/hidden_size", json!(0), "hidden_size"),
        ("k3", "/text_config/hidden_size", json!(4096), "config.json asks for"),
        ("k3", "/text_config/linear_attn_config/kda_layers", json!([0, 1]), "counted from 1"),
        ("k3", "/text_config/linear_attn_config/kda_layers", json!([]), "is missing"),
        ("k3", "/text_config/quantization_config/format", json!("int-quantized"), "int-quantized"),
        ("granite", "/rope_scaling", json!({ "rope_type": "longrope" }), "longrope"),
        ("granite", "/attention_bias", json!(true), "q_proj.bias"),
        ("granite", "/tie_word_embeddings", json!(false), "lm_head.weight"),
    ] {
        let copy = edited(name, &[(pointer, value)]);
        let message = Rig::new(copy.path()).load().err().map(|error| error.to_string()).unwrap_or_default();
        assert!(message.contains(named), "{pointer}: {message}");
    }
}

#[test]
fn both_spellings_of_the_rotary_base_count() {
    let logits = |folder: &std::path::Path| greedy(&mut Rig::new(folder).load().unwrap(), &[1, 2, 3], 1).unwrap();
    let older = edited("granite", &[("/rope_theta", json!(77.0)), ("/rope_parameters", Value::Null)]);
    let newer = edited(
        "granite",
        &[("/rope_theta", Value::Null), ("/rope_parameters", json!({ "rope_type": "default", "rope_theta": 77.0 }))],
    );
    assert!(logits(older.path()) == logits(newer.path()) && logits(older.path()) != logits(&fixture("granite")));
}

#[test]
fn tensors_that_the_config_leaves_unused_are_found() {
    let unused = |folder: &std::path::Path| {
        let (architecture, library, _) = Rig::new(folder).plan().unwrap();
        library.unused_layer_tensor(&architecture.spare_prefixes).map(str::to_owned)
    };
    assert!(["k3", "kimi-linear", "granite"].iter().all(|name| unused(&fixture(name)).is_none()));
    assert!(unused(edited("granite", &[("/num_hidden_layers", json!(1))]).path()).unwrap().contains("layers.1."));
}
