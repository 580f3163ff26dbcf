use std::fs;

use dipper_checkpoint::{Config, read_text};

use crate::assert_refused;

fn sample() -> Config {
    let text = r#"{"text": {"width": 64, "rank": null, "act": "gelu", "groups": 1.0, "layers": [1, 2],
        "zero": 0, "negative": -3, "half": 2.5, "largest": 16777216, "huge": 16777217}}"#;
    Config::parse(text, "a/config.json").unwrap().section("text").unwrap()
}

#[test]
fn reads_values_and_takes_null_as_absent() {
    let config = sample();
    assert_eq!(config.size("width").unwrap(), 64);
    assert_eq!(config.size("largest").unwrap(), 1 << 24);
    assert_eq!(config.get::<Vec<usize>>("layers").unwrap(), [1, 2]);
    assert!(config.has("width") && !config.has("rank") && !config.has("other"));
    assert_eq!(config.optional_size("rank").unwrap(), None);
    assert_eq!(config.optional::<f32>("other").unwrap(), None);
    config.require("groups", 1).unwrap();
    config.require("rank", 7).unwrap();
}

#[test]
fn errors_name_the_file_the_dotted_key_and_the_value() {
    let config = sample();
    assert_refused(config.require("act", "silu"), &["a/config.json", "`text.act` is \"gelu\"", "\"silu\""]);
    assert_refused(config.require("groups", true), &["`text.groups` is 1.0"]);
    assert_refused(config.size("other"), &["`text.other` is missing"]);
    assert_refused(config.get::<u32>("rank"), &["`text.rank` is null"]);
    assert_refused(config.optional::<bool>("width"), &["`text.width` is 64", "boolean"]);
    assert_refused(config.section("layers"), &["`text.layers` is [1,2]", "object"]);
    for key in ["zero", "negative", "half", "huge", "act"] {
        assert_refused(config.optional_size(key), &[key, "from 1 to 16777216"]);
    }
}

#[test]
fn malformed_configs_are_explained() {
    let deep = "[".repeat(100_000);
    for (text, part) in [
        ("{\n\"limit\": Infinity}", "line 2 holds NaN or Infinity"),
        ("{\"limit\": -Infinity}", "NaN or Infinity"),
        ("{\"é\": [1, NaN]}", "NaN or Infinity"),
        ("{\"a\": 1,}", "line 1 column 9"),
        ("[1]", "expected a JSON object"),
        ("", "is empty"),
        ("\n<!DOCTYPE html><html>", "HTML page"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (&deep, "recursion limit"),
    ] {
        assert_refused(Config::parse(text, "config.json"), &["config.json", part]);
    }
}

#[test]
fn text_is_read_however_it_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("prompt.txt");
    let text = "{\"name\": \"天空 🐦\"}\r\n";
    let marked = format!("\u{feff}{text}");
    let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
        fs::write(&path, bytes).unwrap();
        assert_eq!(read_text(&path).unwrap(), text);
        assert_eq!(Config::read(&path).unwrap().get::<String>("name").unwrap(), "天空 🐦");
    }
}

#[test]
fn what_is_not_text_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("prompt.txt");
    assert_refused(read_text(&path), &["cannot open", "prompt.txt"]);
    for (bytes, part) in [
        (&b"fine\ncaf\xe9"[..], "line 2 is not valid UTF-8"),
        (b"\xff\xfea\0b", "not valid UTF-16LE"),
        (b"a\0b\0", "without a byte order mark"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_refused(read_text(&path), &["prompt.txt", part]);
    }
    fs::File::create(&path).unwrap().set_len((256 << 20) + 1).unwrap();
    assert_refused(read_text(&path), &["prompt.txt", "256 MiB"]);
}
