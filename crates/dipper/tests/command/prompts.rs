//! From what a user types or saves to the prompt's ids.

use std::io::Write;
use std::process::Command;
use std::{fs, io};

use dipper_tokens::Tokenizer;
use serde_json::{Value, json};

use crate::scene::{Expect, Scene, fixture};

fn reading(scene: &Scene, model: &str, flags: &str) -> Command {
    scene.run(&fixture(model), &format!("--max-tokens 0 {flags}"))
}

fn ids_of(model: &str, text: &str) -> Value {
    json!(Tokenizer::open(&fixture(model)).unwrap().encode_raw(text).unwrap())
}

#[test]
fn raw_text_has_no_chat_format() {
    let scene = Scene::new();
    assert_eq!(reading(&scene, "k3", "--raw -p '-XY é'").json()["prompt_ids"], json!("-XY é".as_bytes()));
    reading(&scene, "k3", "--raw -p Hello --system Brief").is_refused(&["--raw", "--system"]);
}

#[test]
fn a_template_puts_the_system_text_first() {
    let expected = "<|start_of_role|>system<|end_of_role|>Be brief.<|end_of_text|>\n\
        <|start_of_role|>user<|end_of_role|>Hello<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>";
    let result = reading(&Scene::new(), "granite", "-p Hello --system 'Be brief.'").json();
    assert_eq!(result["prompt_ids"], ids_of("granite", expected));
}

#[test]
fn kimi_k3_chats_with_only_its_tiktoken_model() {
    assert!(!fixture("k3").join("tokenizer.json").exists());
    let expected = "<|open|>message role=\"system\"<|sep|>Be brief.<|close|>message<|sep|><|end_of_msg|>\
        <|open|>message role=\"user\"<|sep|>Hello<|close|>message<|sep|><|end_of_msg|>\
        <|open|>message role=\"assistant\"<|sep|><|open|>response<|sep|>";
    let flags = "-p Hello --system 'Be brief.' --reasoning-effort none --temperature 0 --max-tokens 8";
    let result = Scene::new().run(&fixture("k3"), flags).json();
    assert_eq!(result["prompt_ids"], ids_of("k3", expected));
    assert_ne!(result["text"], "");
}

#[test]
fn prompt_files_read_alike_however_they_were_saved() {
    let (scene, text) = (Scene::new(), "Café ☕\nline two\n");
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let files = [
        text.into(),
        format!("\u{feff}{text}").into_bytes(),
        text.replace('\n', "\r\n").into_bytes(),
        text.replace('\n', "\r").into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for bytes in files {
        fs::write(scene.path("prompt.txt"), &bytes).unwrap();
        let result = reading(&scene, "k3", "--raw --prompt-file prompt.txt").json();
        assert_eq!(result["prompt_ids"], ids_of("k3", text), "{bytes:?}");
    }
}

#[cfg(unix)]
#[test]
fn a_prompt_can_come_through_a_pipe() {
    for name in ["/dev/stdin", "-"] {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(b"XY").unwrap();
        drop(writer);
        let result = reading(&Scene::new(), "k3", &format!("--raw --prompt-file {name}")).stdin(reader).json();
        assert_eq!(result["prompt_ids"], json!(b"XY"));
    }
}

#[test]
fn a_prompt_that_is_absent_empty_or_no_text_is_refused() {
    let scene = Scene::new();
    reading(&scene, "k3", "").is_refused(&["--prompt"]);
    reading(&scene, "k3", "-p ''").is_refused(&["empty"]);
    reading(&scene, "k3", "--prompt-file prompt.txt").is_refused(&["prompt.txt"]);
    for (bytes, cause) in [(&b""[..], "empty"), (b"caf\xe9", "UTF-8"), (b"h\0i\0", "UTF-16")] {
        fs::write(scene.path("prompt.txt"), bytes).unwrap();
        reading(&scene, "k3", "--prompt-file prompt.txt").is_refused(&["prompt.txt", cause]);
    }
}

#[test]
fn ids_are_read_as_they_are_typed_or_printed() {
    let scene = Scene::new();
    for ids in ["1,20,3", "1, 20, 3,", "1 20 3", "[1, 20, 3]", "[[ 1 20\n 3]]"] {
        assert_eq!(reading(&scene, "k3", "").args(["--ids", ids]).json()["prompt_ids"], json!([1, 20, 3]));
    }
    for (ids, cause) in [("1,-2", "`-2`"), ("1.5", "`1.5`"), ("[[1], [2]]", "`1]`"), ("[]", "such as 1,2,3")] {
        reading(&scene, "k3", "").args(["--ids", ids]).is_refused(&[cause]);
    }
}
