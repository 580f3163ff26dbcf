//! Checkpoints in FP8, and experts that are quantised into the cache.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use dipper_checkpoint::{Config, Dtype};
use dipper_ops::{Format, Matrix, ScaleBlock};
use dipper_stream::{Library, Precision, Reporter, Source, Unit};
use dipper_text::families;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::rig::{Hardware, Rig, fixture, greedy, prompt};
use crate::streaming::{check_placements, counts};

/// Checks each fast precision of the FP8 fixture against `exact`, resident and streamed.
pub fn check_fp8_precisions(hardware: Hardware) {
    let logits = |rig: &Rig| greedy(&mut rig.load().unwrap(), &prompt(11, 1), 1).unwrap().prompt_logits;
    let expected = logits(&Rig::new(fixture("glm-fp8")));
    // These are the bounds of `verify`.
    for (precision, bound) in [(Precision::Native, 0.02), (Precision::Int8, 0.05), (Precision::Int4, 0.5)] {
        for expert_cache in [None, Some(0.0)] {
            let mut rig = Rig::new(fixture("glm-fp8"));
            (rig.hardware, rig.precision, rig.request.expert_cache) = (hardware, precision, expert_cache);
            let squares: f32 = expected.iter().zip(logits(&rig)).map(|(left, right)| (left - right).powi(2)).sum();
            let error = (squares / expected.iter().map(|logit| logit * logit).sum::<f32>()).sqrt();
            assert!(error < bound, "{precision:?}, {expert_cache:?}: {error}");
        }
    }
}

#[test]
fn fp8_loads_in_every_precision_and_place() {
    check_fp8_precisions(Hardware::Cpu);
    check_placements(&Rig::new(fixture("glm-fp8")), 4);
    check_placements(&Rig::new(fixture("glm-fp8")).with(|rig| rig.hardware = Hardware::StandInGpu), 2);
}

fn config_of(name: &str, changes: Value) -> Config {
    let mut config = Config::read(fixture(name).join("config.json")).unwrap().json().clone();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Config::parse(&config.to_string(), name).unwrap()
}

#[test]
fn without_weights_the_config_says_what_is_in_fp8() {
    let formats = |name: &str, listed: Value, precision| {
        let quantisation = json!({ "quant_method": "fp8", "modules_to_not_convert": listed });
        let units = families::read(&config_of(name, json!({ "quantization_config": quantisation }))).unwrap().units;
        Library::open(Source::Random, units).unwrap().main_formats(precision).unwrap()
    };
    let fp8 = Format::Fp8Blocks(ScaleBlock::USUAL);
    assert_eq!(formats("glm", json!(["mlp.gate", "model.lay"]), Precision::Int8), [fp8, fp8]);
    assert_eq!(formats("glm", json!(["model.layers"]), Precision::Native), [Format::Bf16; 2]);
    assert_eq!(formats("qwen3-moe", Value::Null, Precision::Int4), [Format::Int4, fp8]);
    assert_eq!(formats("kimi-linear", Value::Null, Precision::Native), [fp8, fp8]);
}

#[test]
fn mxfp4_and_fp8_experts_are_read_as_stored_in_every_precision() {
    for name in ["k3", "glm-fp8"] {
        let bytes_of_an_expert = |precision| {
            let mut rig = Rig::new(fixture(name));
            (rig.precision, rig.request.expert_cache) = (precision, Some(0.0));
            let mut model = rig.load().unwrap();
            greedy(&mut model, &[1], 1).unwrap();
            counts(&model).missed_bytes / counts(&model).requests
        };
        let stored = bytes_of_an_expert(Precision::Exact);
        assert!(stored > 0 && [Precision::Int8, Precision::Int4].map(bytes_of_an_expert) == [stored; 2], "{name}");
    }
}

/// Qwen3-MoE with two layers of BF16 experts that are far larger than a page.
fn wide_model() -> TempDir {
    let sizes = json!({ "hidden_size": 256, "moe_intermediate_size": 512, "num_experts": 3, "num_local_experts": 3 });
    let (config, folder) = (config_of("qwen3-moe", sizes), TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let demands: Vec<_> = families::read(&config).unwrap().units.iter().flat_map(Unit::demands).collect();
    let values = Matrix::random(Format::Bf16, 1024, 256, 1).unwrap();
    let tensors = demands.iter().enumerate().map(|(index, demand)| {
        let bytes = &values.codes()[2 * index..][..2 * demand.shape.iter().product::<usize>()];
        (&demand.name, TensorView::new(Dtype::BF16, demand.shape.clone(), bytes).unwrap())
    });
    safetensors::serialize_to_file(tensors, None, &folder.path().join("model.safetensors")).unwrap();
    std::fs::write(folder.path().join("config.json"), config.json().to_string()).unwrap();
    folder
}

fn streaming(folder: &TempDir, precision: Precision) -> Rig {
    let mut rig = Rig::new(folder.path());
    (rig.precision, rig.request.expert_cache) = (precision, Some(0.0));
    (rig.options.prefetch, rig.options.keep_cache) = (false, true);
    rig
}

#[test]
fn bf16_experts_stream_from_the_cache_in_a_half_or_a_quarter_of_the_bytes() {
    // Five tokens, two layers, two experts and three matrices.
    const WEIGHTS: f64 = (5 * 2 * 2 * 3 * 512 * 256) as f64;
    let folder = wide_model();
    for (precision, bits) in [(Precision::Native, 16.0), (Precision::Int8, 8.5), (Precision::Int4, 4.5)] {
        let rig = streaming(&folder, precision);
        let mut model = rig.load().unwrap();
        let before = model.residence().traffic().unwrap().disk.bytes_read;
        let streamed = greedy(&mut model, &[1], 5).unwrap();
        let read = 8.0 * (model.residence().traffic().unwrap().disk.bytes_read - before) as f64 / WEIGHTS;
        // Reads are of whole pages.
        assert!((bits..1.04 * bits).contains(&read), "{precision:?} read {read} bits a weight");
        let in_memory = rig.with(|rig| (rig.request.expert_cache, rig.options.keep_cache) = (None, false));
        assert!(greedy(&mut in_memory.load().unwrap(), &[1], 5).unwrap() == streamed, "{precision:?}");
    }
}

/// Keeps what it hears of quantising, and breaks the work off beyond a share of it.
struct Watcher {
    heard: Mutex<Vec<[u64; 2]>>,
    most: f64,
}

impl Reporter for Watcher {
    fn progress(&self, task: &'static str, done: u64, total: u64) {
        if task.starts_with("quantising") {
            self.heard.lock().unwrap().push([done, total]);
            if done as f64 > self.most * total as f64 {
                std::panic::resume_unwind(Box::new(()));
            }
        }
    }

    fn warn(&self, message: &str) {
        panic!("{message}");
    }
}

#[test]
fn quantising_shows_progress_and_goes_on_after_an_interruption() {
    let folder = wide_model();
    let run = |rig: &Rig, most: f64| {
        let watcher = Arc::new(Watcher { heard: Mutex::default(), most });
        let rig = rig.clone().with(|rig| rig.options.reporter = watcher.clone());
        let answer = catch_unwind(AssertUnwindSafe(|| greedy(&mut rig.load().unwrap(), &[1], 3).unwrap())).ok();
        (answer, watcher.heard.lock().unwrap().clone())
    };
    let (expected, heard) = run(&streaming(&folder, Precision::Int8), 1.0);
    let all = heard[0][1];
    assert!(expected.is_some() && heard.len() > 18 && heard.is_sorted() && heard.ends_with(&[[all; 2]]));

    // This is among the experts of the last layer.
    let rig = streaming(&folder, Precision::Int8);
    assert!(run(&rig, 0.8).0.is_none());
    let (answer, heard) = run(&rig, 1.0);
    assert!(answer == expected && (all / 5..all / 2).contains(&heard[0][1]), "{heard:?} of {all}");
    assert!(run(&rig, 1.0) == (expected, Vec::new()));
}
