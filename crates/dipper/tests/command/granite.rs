//! The default model's real weights, which `dipper pull` fetches.

use std::fs;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use dipper_checkpoint::hub;
use serde_json::Value;

use crate::scene::{Expect, GREEDY, Scene, length, number};

/// Runs on the usual cache's weights and on all processors, so one at a time.
fn on_granite(scene: &Scene, line: &str) -> Value {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let mut command = scene.dipper(&format!("{line} --threads {}", dipper_cpu::default_threads()));
    command.env("HF_HUB_CACHE", hub::Settings::from_environment().cache).json()
}

#[test]
#[ignore = "needs Granite's weights"]
fn a_third_of_the_memory_gives_the_same_answer() {
    let (scene, line) =
        (Scene::new(), format!("run {GREEDY} --raw -p 'The sky is blue because' --max-tokens 16 --profile"));
    let (whole, streamed) = (on_granite(&scene, &line), on_granite(&scene, &format!("{line} --memory 900MiB")));
    assert_eq!(length(&whole["output_ids"]), 16);
    assert_eq!(streamed["output_ids"], whole["output_ids"]);

    let (peak, streaming) = (&streamed["profile"]["peak"], &streamed["profile"]["decode"]["streaming"]);
    println!("{peak}\n{streaming}");
    let [resident, planned] = ["resident_bytes", "planned_bytes"].map(|key| number(&peak[key]));
    assert!(resident < f64::from(900 << 20) && resident <= planned, "{peak}");
    assert!(streaming["direct_reads"] == true && number(&streaming["bytes_read"]) > 0.0, "{streaming}");
}

/// Compares a precision with `exact` on the start of the Python reference's "Execution model".
fn check_divergence(precision: &str, limit: f64) {
    const SCRIPT: &str = "import sys, pydoc_data.topics as reference
assert sys.version_info[:2] == (3, 11), 'the limits are for the text of Python 3.11'
sys.stdout.buffer.write(' '.join(reference.topics['execmodel'].split()).encode())";
    let scene = Scene::new();
    fs::write(scene.path("text.txt"), Command::new("python3").args(["-c", SCRIPT]).succeeds().output).unwrap();
    let model = "ibm-granite/granite-3.1-1b-a400m-instruct";
    let result = on_granite(&scene, &format!("verify {model} --precision {precision} --prompt-file text.txt"));
    let worst =
        result["tensors"].as_array().unwrap().iter().map(|row| number(&row["relative_error"])).fold(0.0, f64::max);
    let logits = &result["logits"];
    println!("{precision}: {logits}; the worst block's error is {worst:.4}");
    assert_eq!(logits["tokens"], 1024);
    assert!(number(&logits["mean_kl_divergence"]) <= limit, "{logits}");
}

#[test]
#[ignore = "needs Granite's weights and Python 3.11"]
fn native_stays_close_to_exact() {
    check_divergence("native", 0.003);
}

#[test]
#[ignore = "needs Granite's weights and Python 3.11"]
fn int8_stays_close_to_exact() {
    check_divergence("int8", 0.004);
}

#[test]
#[ignore = "needs Granite's weights and Python 3.11"]
fn int4_stays_close_to_exact() {
    check_divergence("int4", 0.13);
}
