//! `dipper run`: its answers, and where they go.

use std::{fs, io};

use serde_json::json;

use crate::scene::{Expect, GREEDY, Scene, case, fixture, flags_of, length, number, read_json, repository, tensor};

#[test]
fn json_has_the_promised_keys_and_the_oracles_ids() {
    for model in ["k3", "k3-deep", "kimi-linear", "granite"].map(fixture) {
        let case = case(&model, "short");
        let result = Scene::new().run(&model, &flags_of(&case)).json();
        assert_eq!([&result["prompt_ids"], &result["output_ids"]], [&case["input_ids"], &case["greedy_ids"]]);
        assert_eq!([&result["device"], &result["precision"], &result["finish_reason"]], ["cpu", "exact", "length"]);
        assert!(result["text"].is_string());
        assert!(
            number(&result["prefill_tokens_per_second"]) > 0.0 && number(&result["decode_tokens_per_second"]) > 0.0
        );
    }
}

#[test]
fn without_a_tokenizer_ids_come_out_as_ids() {
    let (scene, model) = (Scene::new(), fixture("kimi-linear"));
    let case = case(&model, "short");
    let output = scene.run(&model, &flags_of(&case)).succeeds().output;
    assert_eq!(output, format!("{}\n", case["greedy_ids"].to_string().trim_matches(['[', ']'])));
    scene.run(&model, "-p Hello").is_refused(&["tokenizer.json", "--ids"]);
}

#[test]
fn the_answer_ends_before_a_stop_string() {
    // This case's answer holds the bytes 81, 99 and 106 as its sixth to eighth tokens.
    let (scene, model) = (Scene::new(), fixture("k3"));
    let flags = flags_of(&case(&model, "short"));
    let whole = scene.run(&model, &flags).json();
    let stopped = scene.run(&model, &format!("{flags} --stop never --stop Qcj")).json();
    assert_eq!(stopped["text"], whole["text"].as_str().unwrap().split_once("Qcj").unwrap().0);
    assert_eq!((length(&stopped["output_ids"]), &stopped["finish_reason"]), (8, &json!("stop")));
}

#[test]
fn an_end_token_ends_the_answer_unless_it_is_ignored() {
    let scene = Scene::new();
    let model = scene.copy("k3", "model");
    let case = case(&model, "short");
    fs::write(model.join("generation_config.json"), json!({ "eos_token_id": case["greedy_ids"][3] }).to_string())
        .unwrap();
    let result = scene.run(&model, &flags_of(&case)).json();
    assert_eq!((length(&result["output_ids"]), &result["finish_reason"]), (4, &json!("stop")));
    assert_eq!(scene.run(&model, &flags_of(&case)).arg("--ignore-end").json()["output_ids"], case["greedy_ids"]);
}

#[test]
fn a_seed_repeats_an_answer() {
    let scene = Scene::new();
    let sample = |seed: &str| {
        scene.run(&fixture("k3"), &format!("--ids 1 --temperature 2 --max-tokens 40 --ignore-end {seed}")).json()
    };
    let unseeded = sample("");
    assert_eq!(sample(&format!("--seed {}", unseeded["seed"]))["output_ids"], unseeded["output_ids"]);
    assert_ne!(sample("--seed 1")["output_ids"], sample("--seed 2")["output_ids"]);
}

#[test]
fn no_tokens_may_be_asked_for() {
    let scene = Scene::new();
    let result = scene.run(&fixture("k3"), "--ids 1,2 --max-tokens 0").json();
    assert_eq!([&result["output_ids"], &result["text"]], [&json!([]), &json!("")]);
    assert_eq!(scene.run(&fixture("k3"), "--ids 1,2 --max-tokens 0").succeeds().output, "");
}

#[test]
fn a_full_context_ends_the_answer_with_a_note() {
    let printed = Scene::new().run(&fixture("k3"), "--ids 1,2,3 --context 6 --ignore-end --json").succeeds();
    assert!(printed.output.contains(r#""finish_reason":"context""#), "{printed:?}");
    assert!(printed.notes.contains("context 6") && printed.notes.contains("raise --context"), "{printed:?}");
}

#[test]
fn saved_logits_are_the_oracles() {
    for model in ["k3", "kimi-linear", "granite"].map(fixture) {
        let scene = Scene::new();
        scene.run(&model, &flags_of(&case(&model, "short"))).args(["--save-logits", "saved"]).succeeds();
        let (shape, logits) = tensor(&scene.path("saved"), "logits");
        let (golden_shape, golden) = tensor(&model.join("golden.safetensors"), "short.logits");
        let tolerance = number(&read_json(&model.join("cases.json"))["tolerance"]["logits_abs"]) as f32;
        assert_eq!(shape, golden_shape);
        assert!(logits.iter().zip(golden).all(|(logit, golden)| (logit - golden).abs() <= tolerance), "{model:?}");
    }
}

#[test]
fn chunks_threads_and_streaming_change_no_bit() {
    let (scene, model) = (Scene::new(), fixture("k3"));
    let case = case(&model, "long");
    let logits = |flags: &str| {
        let result = scene.run(&model, &format!("{} --save-logits saved {flags}", flags_of(&case))).json();
        assert_eq!(result["output_ids"], case["greedy_ids"], "{flags}");
        fs::read(scene.path("saved")).unwrap()
    };
    let expected = logits("");
    for flags in ["--chunk 1", "--chunk 7 --threads 2", "--chunk 300", "--chunk 64 --expert-cache 10%"] {
        assert!(logits(flags) == expected, "{flags}");
    }
}

#[cfg(unix)]
#[test]
fn saving_logits_replaces_neither_a_link_nor_a_pipe() {
    let scene = Scene::new();
    let save = |name: &str| scene.run(&fixture("k3"), &format!("--ids 1 --max-tokens 0 --save-logits {name}"));
    fs::write(scene.path("old"), "").unwrap();
    std::os::unix::fs::symlink("old", scene.path("link")).unwrap();
    save("link").succeeds();
    assert_eq!(tensor(&scene.path("old"), "logits").0[0], 1);
    scene.program("mkfifo").arg("queue").succeeds();
    save("queue").is_refused(&["queue", "name a file"]);
    save("absent/saved").is_refused(&["absent/saved"]);
}

#[test]
fn reasoning_is_a_note_and_the_answer_is_output() {
    let scene = Scene::new();
    let chat = |effort: &str| {
        let run =
            || scene.run(&fixture("k3"), &format!("{GREEDY} -p Hello --max-tokens 30 --reasoning-effort {effort}"));
        let result = run().json();
        (run().succeeds(), ["reasoning", "text"].map(|key| result[key].as_str().unwrap().to_owned()))
    };
    let (printed, [reasoning, text]) = chat("high");
    assert!(!reasoning.is_empty() && printed.notes.contains(&format!("Reasoning:\n{reasoning}\n")), "{printed:?}");
    assert!(text.is_empty() && printed.output.is_empty() && printed.notes.contains("still reasoning"), "{printed:?}");

    let (printed, [reasoning, text]) = chat("none");
    assert!(reasoning.is_empty() && !printed.notes.contains("Reasoning"), "{printed:?}");
    assert!(!text.is_empty() && printed.output == format!("{text}\n"), "{printed:?}");
}

#[test]
fn a_closed_pipe_ends_the_answer_quietly_and_the_logits_are_kept() {
    let (scene, (_, writer)) = (Scene::new(), io::pipe().unwrap());
    let printed = scene.run(&fixture("k3"), "--ids 1,2 --ignore-end --save-logits saved").stdout(writer).succeeds();
    assert_eq!(printed.notes.lines().count(), 1, "{printed:?}");
    assert_eq!(tensor(&scene.path("saved"), "logits").0[0], 2);
}

#[test]
#[ignore = "needs ../shared"]
fn text_and_chat_equal_moonshots_code() {
    let model = repository().join("../shared/kimi-k3/tiny");
    let (text, chat) = (case(&model, "text"), case(&model, "chat"));
    for (case, prompt, flags) in
        [(&text, &text["text"], "--raw"), (&chat, &chat["messages"][0]["content"], "--reasoning-effort none")]
    {
        let flags = format!("{GREEDY} {flags} --max-tokens {}", length(&case["greedy_ids"]));
        let result = Scene::new().run(&model, &flags).args(["-p", prompt.as_str().unwrap()]).json();
        assert_eq!(
            [&result["prompt_ids"], &result["output_ids"], &result["text"]],
            [&case["input_ids"], &case["greedy_ids"], &case["greedy_text"]]
        );
    }
}
