//! Kimi K3's published tokenizer and chat format, through the routes.

use std::path::Path;

use dipper_media::Picture;
use dipper_server::data_uri;
use dipper_sight::Lens;
use serde_json::{Value, json};

use crate::rig::{CHAT, Rig};

#[test]
#[ignore = "needs ../shared"]
fn k3_prompts_equal_moonshots() {
    let shared = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/kimi-k3");
    let cases: Value = serde_json::from_slice(&std::fs::read(shared.join("chat-cases.json")).unwrap()).unwrap();
    let cases = cases["cases"].as_array().unwrap();
    // Only the tiny model has the file of settings for images, which are the release's.
    let lens = Lens::open(&shared.join("tiny")).unwrap();
    let rig = Rig::of(&shared.join("released"), |server| server.text.as_mut().unwrap().language.lens = Ok(lens));
    assert!(!cases.is_empty());
    for case in cases {
        let mut body = json!({"messages": case["messages"], "chat_template_kwargs": {}});
        for (key, value) in case["options"].as_object().unwrap() {
            let holder = if key.starts_with("thinking") { &mut body["chat_template_kwargs"] } else { &mut body };
            holder[key] = value.clone();
        }
        let mut ids: Vec<u32> = serde_json::from_value(case["ids"].clone()).unwrap();
        if let Some(sizes) = body.as_object_mut().unwrap().shift_remove("image_sizes") {
            assert_eq!(sizes, json!([[640, 480]]));
            body["messages"][0]["content"][1]["image_url"]["url"] = black(640, 480).into();
            // Moonshot's prompt has one id for the image, and `image-size-cases.json` says how many it becomes.
            let pad = rig.ids("<|media_pad|>")[0];
            ids = ids.into_iter().flat_map(|id| vec![id; if id == pad { 414 } else { 1 }]).collect();
        }
        assert_eq!(rig.post(CHAT, &body).json(200)["usage"]["prompt_tokens"], ids.len(), "{}", case["name"]);
        assert_eq!(rig.state().prompts.pop(), Some(ids), "{}", case["name"]);
    }
}

fn black(width: usize, height: usize) -> String {
    let folder = tempfile::TempDir::new().unwrap();
    let path = folder.path().join("black.png");
    Picture { width, height, pixels: vec![0; height * width * 3] }.write_png(&path).unwrap();
    data_uri::of_image(&std::fs::read(path).unwrap())
}
