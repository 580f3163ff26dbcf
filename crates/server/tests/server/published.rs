//! Kimi K3's published tokenizer and chat format, through the routes.

use std::path::Path;

use serde_json::{Value, json};

use crate::rig::{CHAT, Rig};

#[test]
#[ignore = "needs ../shared"]
fn k3_prompts_equal_moonshots() {
    let shared = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/kimi-k3");
    let cases: Value = serde_json::from_slice(&std::fs::read(shared.join("chat-cases.json")).unwrap()).unwrap();
    let cases = cases["cases"].as_array().unwrap();
    let rig = Rig::of(&shared.join("released"), |_| {});
    assert!(!cases.is_empty());
    for case in cases {
        let mut body = json!({"messages": case["messages"], "chat_template_kwargs": {}});
        for (key, value) in case["options"].as_object().unwrap() {
            let holder = if key.starts_with("thinking") { &mut body["chat_template_kwargs"] } else { &mut body };
            holder[key] = value.clone();
        }
        let reply = rig.post(CHAT, &body);
        if body.get("image_sizes").is_some() {
            assert!(reply.json(400).to_string().contains("images are not supported"));
            continue;
        }
        assert_eq!(
            reply.json(200)["usage"]["prompt_tokens"],
            case["ids"].as_array().unwrap().len(),
            "{}",
            case["name"]
        );
        assert_eq!(json!(rig.state().prompts.pop()), case["ids"], "{}", case["name"]);
    }
}
