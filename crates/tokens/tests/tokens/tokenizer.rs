//! Loading and encoding.

use std::fs;

use dipper_tokens::{ChatFormat, Reply, Sampler, Tokenizer, end_ids};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{FIXTURES, Model, assert_refused, cases, edited, fixture};

#[test]
fn ids_equal_the_oracles() {
    for name in FIXTURES {
        assert!(Tokenizer::present(&fixture(name)));
        Model::open(&fixture(name)).check_texts(&cases(name));
    }
}

#[test]
fn everything_can_be_shared_between_threads() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Tokenizer, ChatFormat, Reply, Sampler)>();
}

#[test]
fn ids_beyond_the_vocabulary_have_no_bytes() {
    let tokenizer = Tokenizer::open(&fixture("kimi")).unwrap();
    assert_eq!(tokenizer.bytes_of(1155), b"<|reserved_token_1155|>");
    assert_eq!(tokenizer.encode_raw("<|reserved_token_1155|>").unwrap(), [1155]);
    assert_eq!(tokenizer.bytes_of(1156), b"");
    assert_eq!(tokenizer.bytes_of(u32::MAX), b"");
}

#[test]
fn long_runs_lose_nothing() {
    for (name, count) in [("kimi", 120_000), ("byte-level", 60_000)] {
        let model = Model::open(&fixture(name));
        for unit in [" ", "a", "A", "\n ", "河", "<|im_end|>"] {
            let text = unit.repeat(count / unit.len()) + "x";
            assert!(model.spell(&model.tokenizer.encode(&text).unwrap()) == text, "{name}: {unit:?}");
        }
    }
}

#[test]
fn files_work_as_people_save_them() {
    let edits: [fn(String) -> Vec<u8>; 3] = [
        |text| format!("\u{feff}{}\r\n\r\n", text.replace('\n', "\r\n")).into(),
        |text| text.trim_end().into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for (name, file) in
        [("kimi", "tiktoken.model"), ("kimi", "tokenizer_config.json"), ("byte-level", "tokenizer.json")]
    {
        for edit in edits {
            Model::open(edited(name, file, edit).path()).check_texts(&cases(name));
        }
    }
}

#[test]
fn a_damaged_tiktoken_model_names_its_line() {
    let open = |edit: &dyn Fn(String) -> String| Tokenizer::open(edited("kimi", "tiktoken.model", edit).path());
    for (line, complaint) in [
        ("Iw==", "line 3 is not"),
        ("I*== 2", "line 3 is not"),
        ("Iw== -2", "line 3 is not"),
        ("Iw== 1", "line 3 repeats rank 1"),
        ("IQ== 2", "line 3 repeats the token of rank 0"),
        ("Iw== 4000000000", "line 3 has rank 4000000000"),
        ("IyMjIw== 2", "byte 0x23"),
    ] {
        assert_refused(open(&|text| text.replacen("Iw== 2", line, 1)), &["tiktoken.model", complaint]);
    }
    assert_refused(open(&|text| text.split_inclusive('\n').take(700).collect()), &["has 700 tokens", "begin at 900"]);
    assert_refused(open(&|_| String::new()), &["tiktoken.model", "download"]);
}

#[test]
fn a_missing_or_damaged_tokenizer_is_named() {
    let empty = TempDir::new().unwrap();
    assert!(!Tokenizer::present(empty.path()));
    assert_refused(Tokenizer::open(empty.path()), &["tokenizer.json", "tiktoken.model", "--ids"]);
    fs::copy(fixture("kimi/tiktoken.model"), empty.path().join("tiktoken.model")).unwrap();
    assert_refused(Tokenizer::open(empty.path()), &["tokenizer_config.json"]);

    let cut = edited("byte-level", "tokenizer.json", |text| text[..text.find("\"decoder\"").unwrap() + 15].to_owned());
    assert_refused(Tokenizer::open(cut.path()), &["tokenizer.json"]);
    for (pointer, value, complaint) in [
        ("/decoder", json!({"type": "WordPiece", "prefix": "##", "cleanup": true}), "`WordPiece`"),
        ("/decoder", json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}), "`Strip`"),
        ("/decoder", Value::Null, "decoder"),
        ("/model/merges", json!([["no such", "token"]]), "not a valid tokenizer"),
        ("/model/vocab/a", json!(4_000_000_000u32), "id 4000000000"),
        ("/normalizer", json!({"type": "Precompiled"}), "not a valid tokenizer"),
    ] {
        let folder = edited("byte-level", "tokenizer.json", |text| {
            let mut json: Value = serde_json::from_str(&text).unwrap();
            *json.pointer_mut(pointer).unwrap() = value;
            json.to_string()
        });
        assert_refused(Tokenizer::open(folder.path()), &["tokenizer.json", complaint]);
    }
}

#[test]
fn tokens_that_only_the_config_has_are_added() {
    let with_id = |id: &str| {
        let config = json!({"added_tokens_decoder": {id: {"content": "<d>", "special": true}}});
        Tokenizer::open(edited("byte-level", "tokenizer_config.json", |_| config.to_string()).path())
    };
    assert_eq!(with_id("456").unwrap().encode_raw("<d>").unwrap(), [456]);
    assert_refused(with_id("460"), &["<d>", "460"]);
}

#[test]
fn end_ids_come_from_every_file() {
    assert_eq!(Tokenizer::open(&fixture("kimi")).unwrap().end_ids(), [901, 902]);
    assert_eq!(Tokenizer::open(&fixture("byte-level")).unwrap().end_ids(), [451]);

    let folder = TempDir::new().unwrap();
    let write = |name, text| fs::write(folder.path().join(name), text).unwrap();
    assert!(end_ids(folder.path()).unwrap().is_empty());
    write("config.json", r#"{"eos_token_id": null, "text_config": {"eos_token_id": 7}}"#);
    write("generation_config.json", r#"{"eos_token_id": [9, 7]}"#);
    write(
        "tokenizer_config.json",
        r#"{"eos_token": {"content": "E"}, "added_tokens_decoder": {"3": {"content": "E"}}}"#,
    );
    assert_eq!(end_ids(folder.path()).unwrap(), [3, 7, 9]);
    write("generation_config.json", r#"{"eos_token_id": "E"}"#);
    assert_refused(end_ids(folder.path()), &["generation_config.json", "eos_token_id"]);
}
