//! Images in the three APIs.

use dipper_server::data_uri;
use dipper_sight::Lens;
use serde_json::{Value, json};

use crate::rig::{CHAT, MESSAGES, RESPONSES, Rig, fixture};

fn seeing() -> Rig {
    Rig::with(|server| server.text.as_mut().unwrap().language.lens = Ok(Lens::open(&fixture("../sight")).unwrap()))
}

fn uri(name: &str) -> String {
    data_uri::of_image(&std::fs::read(fixture("../sight").join(name)).unwrap())
}

fn part(route: &str, uri: &str) -> Value {
    match (route, uri.split_once(";base64,")) {
        (CHAT, _) => json!({"type": "image_url", "image_url": {"url": uri, "detail": "auto"}}),
        (RESPONSES, _) => json!({"type": "input_image", "image_url": uri, "detail": "auto"}),
        (_, Some((_, data))) => {
            json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}})
        }
        (_, None) => json!({"type": "image", "source": {"type": "url", "url": uri}}),
    }
}

fn asking(route: &str, parts: Value) -> Value {
    let messages = json!([{"role": "user", "content": parts}]);
    match route {
        CHAT => json!({"messages": messages, "reasoning_effort": "none"}),
        RESPONSES => json!({"input": messages, "reasoning": {"effort": "none"}}),
        _ => json!({"messages": messages}),
    }
}

#[test]
fn every_api_makes_moonshots_prompt_and_counts_it() {
    let cases: Value = serde_json::from_slice(&std::fs::read(fixture("../sight/cases.json")).unwrap()).unwrap();
    let (rig, case) = (seeing(), &cases["cases"][0]);
    for (route, counter) in [(CHAT, None), (RESPONSES, Some("input_tokens")), (MESSAGES, Some("count_tokens"))] {
        let [first, second] = ["colour.png", "large_alpha.png"].map(|name| part(route, &uri(name)));
        let body = asking(route, json!([first, second, {"type": "text", "text": case["text"]}]));
        let ids = rig.prompt(route, &body);
        assert_eq!(json!(ids), case["input_ids"], "{route}");
        if let Some(counter) = counter {
            assert_eq!(rig.post(&format!("{route}/{counter}"), &body).json(200)["input_tokens"], ids.len());
        }
    }
    assert_eq!(rig.get("/v1/models").json(200)["data"][0]["input_modalities"], json!(["text", "image"]));
}

#[test]
fn an_image_stays_with_its_result_when_results_change_their_order() {
    let rig = seeing();
    let call = |id| json!({"type": "tool_use", "id": id, "name": "look", "input": {}});
    let result = |id, name| json!({"type": "tool_result", "tool_use_id": id, "content": [part(MESSAGES, &uri(name))]});
    let body = json!({"stream": true, "messages": [
        {"role": "user", "content": "Look"},
        {"role": "assistant", "content": [call("a"), call("b")]},
        {"role": "user", "content": [result("b", "turned.png"), result("a", "colour.png")]},
    ]});
    let prompt = rig.spelled_prompt(MESSAGES, &body);
    assert!(prompt.find("image 50x31").unwrap() < prompt.find("image 17x40").unwrap(), "{prompt}");

    let job = std::thread::scope(|scope| {
        rig.waits();
        scope.spawn(|| rig.post(MESSAGES, &body));
        let mut job = rig.job();
        crate::rig::play(&mut job, &[]);
        job
    });
    assert_eq!(job.images.iter().map(|placed| placed.image.size()).collect::<Vec<_>>(), [[50, 31], [17, 40]]);
    let [pad, end] = ["<|media_pad|>", "<|end_of_msg|>"].map(|token| rig.ids(token)[0]);
    let pads = (0..job.prompt.len()).filter(|position| job.prompt[*position] == pad);
    assert!(pads.eq(job.images.iter().flat_map(|placed| placed.positions())));
    assert_eq!(job.boundaries.iter().map(|after| job.prompt[after - 1]).collect::<Vec<_>>(), [end; 4]);
}

#[test]
fn an_images_bytes_do_not_count_as_text() {
    let mut file = std::fs::read(fixture("../sight/dot.png")).unwrap();
    file.resize(2 << 20, 0);
    let body = asking(CHAT, json!([part(CHAT, &data_uri::of_image(&file))]));
    assert!(seeing().spelled_prompt(CHAT, &body).contains("image 1x1"));
}

#[test]
fn what_cannot_be_seen_is_refused_by_name() {
    let (rig, blind) = (seeing(), Rig::new());
    for route in [CHAT, RESPONSES, MESSAGES] {
        let refused = |rig: &Rig, uri: &str, count: usize, words: &str| {
            let message = rig.post(route, &asking(route, json!(vec![part(route, uri); count]))).json(400).to_string();
            assert!(message.contains(words) && (count > 1 || message.contains("[0].content[0].")), "{message}");
        };
        refused(&rig, "https://example.invalid/a.png", 1, "fetches no address");
        refused(&rig, fixture("../sight/dot.png").to_str().unwrap(), 1, "opens no file");
        refused(&rig, "data:image/png;base64,?", 1, "not valid base64");
        refused(&rig, "data:image/png;base64,SGVsbG8=", 1, "not a PNG, JPEG or WebP");
        refused(&rig, &uri("dot.png"), 257, "the limit is 256");
        refused(&blind, &uri("dot.png"), 1, "no vision tower");
    }
    assert!(rig.state().prompts.is_empty() && blind.state().prompts.is_empty());
    assert!(blind.get("/v1/models").json(200)["data"][0].get("input_modalities").is_none());
}
