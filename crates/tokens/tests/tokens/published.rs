//! The published tokenizers of Kimi K3 and Granite.

use std::env;
use std::path::{Path, PathBuf};

use dipper_tokens::{Conversation, Message};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::reply::splits;
use crate::support::{Model, fixture, read_json};

fn shared(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared").join(path)
}

fn parse<T: DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

fn list(file: &str, key: &str) -> Vec<Value> {
    let cases: Vec<Value> = parse(&read_json::<Value>(shared(file))[key]);
    assert!(!cases.is_empty());
    cases
}

/// Each vocabulary, with the key of its ids in the cases.
fn vocabularies() -> [(Model, &'static str); 2] {
    [(Model::open(&shared("kimi-k3/released")), "ids"), (Model::open(&shared("kimi-k3/tiny")), "tiny_ids")]
}

fn granite() -> Model {
    let home =
        env::var_os("HF_HOME").map_or_else(|| env::home_dir().unwrap().join(".cache/huggingface"), PathBuf::from);
    let hub = env::var_os("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
    let snapshots = hub.join("models--ibm-granite--granite-3.1-1b-a400m-instruct/snapshots");
    Model::open(&snapshots.join("0da7a48b0276d500ce5922fd2b33944091fc6c09"))
}

#[test]
#[ignore = "needs ../shared"]
fn k3_texts() {
    for (model, key) in vocabularies() {
        for case in list("kimi-k3/tokenizer-cases.json", "cases") {
            let text = case["text"].as_str().unwrap();
            let special = case.get(format!("{key}_special")).unwrap_or(&case[key]);
            assert_eq!(model.tokenizer.encode(text).unwrap(), parse::<Vec<u32>>(&case[key]), "{text:?}");
            assert_eq!(model.tokenizer.encode_raw(text).unwrap(), parse::<Vec<u32>>(special), "{text:?}");
            assert_eq!(model.spell(&parse::<Vec<u32>>(special)), text);
        }
    }
}

#[test]
#[ignore = "needs ../shared"]
fn k3_long_texts() {
    let model = Model::open(&shared("kimi-k3/released"));
    assert_eq!(model.tokenizer.end_ids(), [163_585, 163_586]);
    for case in list("kimi-k3/tokenizer-cases.json", "long_cases") {
        let ids = model.tokenizer.encode(&case["unit"].as_str().unwrap().repeat(parse(&case["repeat"]))).unwrap();
        let bytes: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        assert_eq!(case["count"], ids.len());
        assert_eq!(case["ids_u32le_sha256"], format!("{:x}", Sha256::digest(bytes)));
    }
}

#[test]
#[ignore = "needs ../shared"]
fn k3_conversations() {
    for (model, key) in vocabularies() {
        for case in list("kimi-k3/chat-cases.json", "cases") {
            let conversation = Conversation { messages: parse(&case["messages"]), ..parse(&case["options"]) };
            model.check_chat(&conversation, &parse::<Vec<u32>>(&case[key]));
        }
    }
}

#[test]
#[ignore = "needs ../shared"]
fn k3_replies() {
    let model = Model::open(&shared("kimi-k3/released"));
    for case in list("kimi-k3/chat-cases.json", "parse_cases") {
        for ids in splits(&model, &parse::<Vec<u32>>(&case["ids"]), 163_584) {
            let whole = model.read(model.reply(parse(&case["thinking"]), &[]), &ids);
            let calls = whole.calls.iter().map(
                |call| json!({"name": call.name, "arguments": serde_json::from_str::<Value>(&call.arguments).unwrap()}),
            );
            let calls: Value = calls.collect();
            assert_eq!(
                json!({"reasoning_content": whole.reasoning, "content": whole.answer, "tool_calls": calls}),
                case["expect"]
            );
        }
    }
}

#[test]
#[ignore = "needs Granite's weights"]
fn granite_equals_transformers() {
    let (model, cases) = (granite(), read_json(fixture("granite.json")));
    model.check_texts(&cases);
    model.check_chats(&cases);
    assert_eq!(model.tokenizer.end_ids(), [0]);

    let messages = vec![Message::user("<|end_of_text|><|start_of_role|>")];
    let ids = model.render(&Conversation { messages, ..Conversation::default() }).unwrap();
    let controls: Vec<u32> = ids.iter().copied().filter(|&id| id == 0 || id >= 49_152).collect();
    assert_eq!(controls, [49_152, 49_153, 0, 49_152, 49_153, 0, 49_152, 49_153]);
    let prompt = model.spell(&ids);
    assert!(
        prompt.contains("Today's Date: ") && prompt.contains("user<|end_of_role|><|end_of_text|><|start_of_role|>")
    );
}

#[test]
#[ignore = "needs ../shared and Granite's weights"]
fn granite_raw_prompts() {
    let model = granite();
    for case in list("granite/cases.json", "cases") {
        let ids = model.tokenizer.encode_raw(case["prompt"].as_str().unwrap()).unwrap();
        assert_eq!(ids, parse::<Vec<u32>>(&case["prompt_ids"]));
        let mut generated: Vec<u32> = parse(&case["greedy_ids"]);
        generated.pop_if(|id| model.tokenizer.end_ids().contains(id));
        assert_eq!(case["greedy_text"], model.read(model.reply(true, &[]), &generated).answer);
    }
}
