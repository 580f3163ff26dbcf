use std::collections::BTreeMap;

use dipper_golden::{Suite, manifest, released};
use dipper_network::{Folder, Layout};
use serde_json::{Value, json};

use super::{assert_refused, edited, fixture, grey, open};
use crate::config::{MODEL, PICTURES, VIDEOS};
use crate::{Attachment, Encoder, FILES, LAYERS, Presentation, is_needed};

fn released_encoder() -> Encoder {
    Encoder::new(&Folder::new(released(""), Layout::Diffusers), LAYERS).unwrap()
}

fn demands(encoder: &Encoder) -> BTreeMap<String, (String, Vec<usize>)> {
    let demands = encoder.vision.part().demands().chain(encoder.language.part().demands());
    demands.map(|demand| (demand.name, (format!("{:?}", demand.dtype), demand.shape))).collect()
}

#[test]
#[ignore = "needs ../shared"]
fn the_released_config_asks_for_the_manifest() {
    let mut tensors = manifest("text_encoder.json");
    tensors.retain(|name, _| is_needed(name));
    assert_eq!(demands(&released_encoder()), tensors);
}

#[test]
fn what_is_fetched_is_what_is_read() {
    let index = fixture().config("text_encoder/model.safetensors.index.json").unwrap();
    let mut names: Vec<&String> = index.json()["weight_map"].as_object().unwrap().keys().collect();
    names.retain(|name| is_needed(name));
    names.sort();
    assert_eq!(Vec::from_iter(demands(&open(&fixture()).0).keys()), names);

    let mut nowhere = Folder::new("nowhere", Layout::Diffusers);
    nowhere.configs.extend(FILES.into_iter().filter_map(|file| Some((file, fixture().config(file).ok()?))));
    Encoder::new(&nowhere, LAYERS).unwrap();
}

#[test]
#[ignore = "needs ../shared"]
fn angles_match_at_the_released_sizes() {
    let (suite, encoder) = (Suite::shared(), released_encoder());
    let stage = suite.stage("rope_released_sizes");
    let expected = suite.tensors(&stage["file"]);
    let places = expected.ids("vision.positions");
    let places = places.as_chunks().0.iter().map(|place: &[u32; 2]| place.map(|coordinate| coordinate as usize));
    for (name, table) in [
        ("text.sin", encoder.language.angles(expected.ids("text.positions").as_chunks().0)),
        ("vision.sin", encoder.vision.angles(places)),
    ] {
        let sines: Vec<f32> = table.chunks(expected.shape(name)[1]).skip(1).step_by(2).flatten().copied().collect();
        assert_eq!(sines.len(), expected.values(name).len());
        let error =
            sines.iter().zip(expected.values(name)).map(|(ours, theirs)| (ours - theirs).abs()).fold(0.0, f32::max);
        assert!(f64::from(error) <= stage["tolerance"]["max_abs"].as_f64().unwrap(), "{name} is off by {error}");
    }
}

#[test]
fn other_spellings_describe_the_same_model() {
    let text = fixture().config(MODEL).unwrap().json()["text_config"].clone();
    let newer = [
        ("text_config/rope_parameters", text["rope_scaling"].clone()),
        ("text_config/rope_parameters/rope_theta", text["rope_theta"].clone()),
        ("text_config/rope_scaling", Value::Null),
        ("text_config/rope_theta", Value::Null),
        ("vision_config/rope_parameters", json!({"rope_type": "axial", "rope_theta": 10000.0})),
    ];
    let size = fixture().config(PICTURES).unwrap().json()["size"].clone();
    let older = [
        ("min_pixels", size["shortest_edge"].clone()),
        ("max_pixels", size["longest_edge"].clone()),
        ("size", Value::Null),
    ];
    let describe = |folder| format!("{:?}", Encoder::new(&folder, LAYERS).unwrap());
    assert!(describe(edited(edited(fixture(), MODEL, &newer), PICTURES, &older)) == describe(fixture()));
    let other_base = [("vision_config/rope_parameters", json!({"rope_theta": 100}))];
    assert!(describe(edited(fixture(), MODEL, &other_base)) != describe(fixture()));
}

#[test]
fn another_model_is_refused_by_name() {
    for (file, path, value) in [
        (MODEL, "model_type", json!("qwen3_vl_moe")),
        (MODEL, "quantization_config", json!({"quant_method": "fp8"})),
        (MODEL, "image_token_id", json!(1_000_000)),
        (MODEL, "text_config/hidden_act", json!("gelu")),
        (MODEL, "text_config/attention_bias", json!(true)),
        (MODEL, "text_config/num_hidden_layers", json!(LAYERS - 1)),
        (MODEL, "text_config/num_key_value_heads", json!(5)),
        (MODEL, "text_config/head_dim", json!(7)),
        (MODEL, "text_config/rms_norm_eps", json!(-1)),
        (MODEL, "text_config/rope_theta", Value::Null),
        (MODEL, "text_config/partial_rotary_factor", json!(0.5)),
        (MODEL, "text_config/rope_scaling/rope_type", json!("yarn")),
        (MODEL, "text_config/rope_scaling/rope_theta", json!(3)),
        (MODEL, "text_config/rope_scaling/mrope_interleaved", json!(false)),
        (MODEL, "text_config/rope_scaling/mrope_section", json!([3, 3])),
        (MODEL, "vision_config/hidden_act", json!("silu")),
        (MODEL, "vision_config/num_heads", json!(4)),
        (MODEL, "vision_config/out_hidden_size", json!(17)),
        (MODEL, "vision_config/temporal_patch_size", json!(1)),
        (MODEL, "vision_config/spatial_merge_size", json!(1000)),
        (MODEL, "vision_config/num_position_embeddings", json!(26)),
        (MODEL, "vision_config/deepstack_visual_indexes", json!([1, 1])),
        (MODEL, "vision_config/deepstack_visual_indexes", json!([1, 600])),
        (PICTURES, "patch_size", json!(14)),
        (PICTURES, "do_normalize", json!(false)),
        (PICTURES, "size/shortest_edge", json!(0)),
        (VIDEOS, "size", json!({"shortest_edge": 9, "longest_edge": 8})),
        (VIDEOS, "resample", json!(2)),
        (VIDEOS, "image_std", json!([1, 0, 1])),
    ] {
        let words = format!("{file}: `{}` is {value}", path.replace('/', "."));
        assert_refused(Encoder::new(&edited(fixture(), file, &[(path, value)]), LAYERS), &words);
    }
}

#[test]
fn work_counts_every_weight_once_a_row_and_attention() {
    let (encoder, tokenizer) = open(&fixture());
    let weights = |within: &str| -> u64 {
        let matrices =
            demands(&encoder).into_iter().filter(|(name, (_, shape))| name.contains(within) && shape.len() > 1);
        matrices.map(|(_, (_, shape))| shape.iter().product::<usize>() as u64).sum()
    };
    // The fixture's language model has 6 heads of 12, and its tower 6 blocks of 24 channels.
    let attention = LAYERS as u64 * 2 * (10 * 10 / 2) * 6 * 12;
    assert_eq!(encoder.language.work(&Presentation::of_ids(vec![1; 10])), 10 * weights(".layers.") + attention);
    let presentation = encoder.present(&tokenizer, &[Attachment::Picture(&grey(96, 64))], "a").unwrap();
    let products = 24 * (weights(".blocks.") + weights("patch_embed")) + 6 * weights("merger");
    assert_eq!(encoder.vision.work(&presentation), products + 6 * 2 * 24 * 24 * 24);
}
