//! `/v1/completions`, `/v1/models`, `/health` and `/metrics`.

use serde_json::json;

use crate::rig::{CACHED, CHAT, COMPLETIONS, CONTEXT, ROUTES, Rig, hello, joined};

#[test]
fn a_prompt_is_continued_as_it_is() {
    let rig = Rig::new();
    let (text, ids) = ("ab<|sep|>c", rig.ids("ab<|sep|>c"));
    for prompt in [json!(text), json!([text]), json!(ids), json!([ids])] {
        assert_eq!(rig.prompt(COMPLETIONS, &json!({"prompt": prompt})), ids);
    }
    let reply = rig.says("d<|sep|>é").post(COMPLETIONS, &json!({"prompt": text})).json(200);
    assert_eq!(reply["choices"], json!([{"index": 0, "text": "d<|sep|>é", "logprobs": null, "finish_reason": "stop"}]));
    assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], CACHED);
    let events = rig.post(COMPLETIONS, &json!({"prompt": text, "stream": true, "echo": true})).events();
    assert_eq!(joined(&events, "/choices/0/text"), "ab<|sep|>cd<|sep|>é");

    let reply = rig.says(&"1".repeat(99)).post(COMPLETIONS, &json!({"prompt": text})).json(200);
    assert_eq!(reply["usage"]["completion_tokens"], 16);
}

#[test]
fn an_echo_scores_the_prompt() {
    let rig = Rig::new();
    let body = json!({"prompt": "1<|sep|>2", "echo": true, "logprobs": 2, "max_tokens": 1});
    let odds = rig.says("3").post(COMPLETIONS, &body).json(200)["choices"][0]["logprobs"].take();
    assert_eq!([&odds["tokens"], &odds["text_offset"]], [&json!(["1", "<|sep|>", "2", "3"]), &json!([0, 1, 8, 9])]);
    assert!(odds["token_logprobs"][0].is_null() && odds["top_logprobs"][0].is_null());
    assert!((1..4).all(|index| (odds["token_logprobs"][index].as_f64().unwrap().exp() - 0.75).abs() < 1e-5));
    assert_eq!(odds["top_logprobs"][2].as_object().unwrap().keys().collect::<Vec<_>>(), ["2", "3"]);
}

#[test]
fn models_are_listed_in_the_askers_shape() {
    let rig = Rig::new();
    let model = rig.get("/v1/models").json(200)["data"][0].take();
    assert_eq!(
        [&model["id"], &model["object"], &model["context_length"]],
        [&json!("makers/tiny"), &json!("model"), &json!(CONTEXT)]
    );
    assert_eq!(rig.get("/v1/models/makers/tiny").json(200), model);
    assert_eq!(rig.get("/v1/models/makers%2Ftiny").json(200), model);
    assert_eq!(rig.get("/v1/models/other").json(404)["error"]["code"], "model_not_found");
    let list = rig.send("GET /v1/models", &["anthropic-version: 2023-06-01"], b"").json(200);
    assert_eq!([&list["data"][0]["type"], &list["last_id"]], ["model", "makers/tiny"]);
}

#[test]
fn a_server_may_have_no_text_model() {
    let rig = Rig::with(|server| server.text = None);
    assert_eq!(rig.get("/health").json(200), json!({"status": "ok"}));
    assert_eq!(rig.get("/v1/models").json(200)["data"], json!([]));
    assert_eq!(rig.metric("dipper_slots"), Some(0.0));
    for route in ROUTES {
        let reply = rig.post(route, &hello(route, json!({}))).json(404);
        assert!(reply["error"]["message"].as_str().unwrap().contains("no text model"));
    }
}

#[test]
fn health_and_metrics_follow_the_model() {
    let rig = Rig::new();
    rig.says("Hm.").post(CHAT, &hello(CHAT, json!({}))).json(200);
    rig.post(CHAT, &json!({})).json(400);
    let expected = [
        ("dipper_http_responses_total{status=\"400\"}", 1.0),
        ("dipper_generations_total{ending=\"stop\"}", 1.0),
        ("dipper_first_token_seconds_bucket{le=\"1000\"}", 1.0),
        ("dipper_first_token_seconds_count", 1.0),
        ("dipper_requests_waiting", 3.0),
        ("dipper_prompt_cached_tokens_total", 2f64.powi(40)),
    ];
    expected.into_iter().for_each(|(name, value)| assert_eq!(rig.metric(name), Some(value), "{name}"));
    rig.get("/health").json(200);
    rig.state().has_stopped = true;
    rig.get("/health").json(503);
}
