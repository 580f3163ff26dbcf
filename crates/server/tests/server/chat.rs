//! `/v1/chat/completions`.

use serde_json::{Value, json};

use crate::rig::{CACHED, CHAT, Rig, THEN, calling, hello, joined};

pub fn weather() -> Value {
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}});
    json!({"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": parameters}})
}

/// A conversation with a call and its result, which the other APIs' tests put into their own words.
pub fn round_trip(arguments: Value) -> Value {
    let call = json!({"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}});
    json!({"tools": [weather()], "messages": [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "Oslo?"},
        {"role": "assistant", "reasoning_content": "Look it up.", "content": "Checking.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain."},
        {"role": "user", "content": "And so?"},
    ]})
}

/// A reply's reasoning, answer and calls, which must be the same whole and streamed.
fn parts(rig: &Rig, more: Value) -> (String, String, Vec<String>) {
    let mut body = hello(CHAT, more);
    let whole = rig.post(CHAT, &body).json(200)["choices"][0].take();
    body["stream"] = true.into();
    let events = rig.post(CHAT, &body).events();
    let [reasoning, answer] = ["reasoning_content", "content"].map(|key| {
        let streamed = joined(&events, &format!("/choices/0/delta/{key}"));
        assert_eq!(streamed, whole["message"][key].as_str().unwrap_or_default());
        streamed
    });
    let calls = whole["message"]["tool_calls"].as_array().cloned().unwrap_or_default();
    for key in ["name", "arguments"] {
        let streamed = joined(&events, &format!("/choices/0/delta/tool_calls/0/function/{key}"));
        assert_eq!(streamed, joined(&calls, &format!("/function/{key}")));
    }
    assert_eq!(joined(&events, "/choices/0/finish_reason"), whole["finish_reason"]);
    (reasoning, answer, calls.iter().map(|call| call["function"]["name"].as_str().unwrap().to_owned()).collect())
}

#[test]
fn a_whole_reply_has_reasoning_answer_and_usage() {
    let rig = Rig::new();
    let text = format!("Hm.{THEN}Héllo 🌍");
    let reply = rig.says(&text).post(CHAT, &hello(CHAT, json!({}))).json(200);
    let (prompt, generated) = (rig.state().prompts[0].len(), rig.ids(&text).len() + 1);
    assert!(reply["id"].as_str().unwrap().starts_with("chatcmpl-") && reply["created"].as_u64() > Some(1 << 30));
    assert_eq!([&reply["object"], &reply["model"]], ["chat.completion", "makers/tiny"]);
    let message = json!({"role": "assistant", "content": "Héllo 🌍", "reasoning_content": "Hm."});
    assert_eq!(reply["choices"], json!([{"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"}]));
    let usage = &reply["usage"];
    assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"]], [prompt, generated]);
    assert_eq!(
        [&usage["total_tokens"], &usage["prompt_tokens_details"]["cached_tokens"]],
        [prompt + generated, CACHED]
    );
    let reasoning = usage["completion_tokens_details"]["reasoning_tokens"].as_u64().unwrap() as usize;
    assert!((rig.ids("Hm.").len()..=rig.ids(&format!("Hm.{THEN}")).len()).contains(&reasoning), "{reasoning}");
}

#[test]
fn deltas_leave_absent_fields_out_and_name_a_call_once() {
    let rig = Rig::new();
    rig.says(&format!("a{THEN}b{}", calling(&["weather", "weather"])));
    let mut events = rig.post(CHAT, &hello(CHAT, json!({"stream": true, "tools": [weather()]}))).events();
    assert_eq!(events.pop().unwrap(), "[DONE]");
    assert!(events.iter().all(|event| event["id"] == events[0]["id"] && event.get("usage").is_none()));
    let deltas: Vec<&Value> = events.iter().map(|event| &event["choices"][0]["delta"]).collect();
    let ids = [3, 5].map(|index| &deltas[index]["tool_calls"][0]["id"]);
    assert!(ids[0].is_string() && ids[0] != ids[1]);
    let function = json!({"name": "weather", "arguments": ""});
    let opening = |index: usize| json!({"tool_calls": [{"index": index, "id": ids[index], "type": "function", "function": function}]});
    let arguments = &deltas[4]["tool_calls"][0]["function"]["arguments"];
    assert_eq!(serde_json::from_str::<Value>(arguments.as_str().unwrap()).unwrap(), json!({"city": "Oslo"}));
    let rest = |index: usize| json!({"tool_calls": [{"index": index, "function": {"arguments": arguments}}]});
    let expected = json!([
        {"role": "assistant", "content": ""}, {"reasoning_content": "a"}, {"content": "b"},
        opening(0), rest(0), opening(1), rest(1), {},
    ]);
    assert_eq!(json!(deltas), expected);
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "tool_calls");
}

#[test]
fn streamed_usage_comes_in_a_last_chunk_with_no_choices() {
    let rig = Rig::new();
    let usage = rig.says("Hm.").post(CHAT, &hello(CHAT, json!({}))).json(200)["usage"].take();
    let events =
        rig.post(CHAT, &hello(CHAT, json!({"stream": true, "stream_options": {"include_usage": true}}))).events();
    let [earlier @ .., last, done] = &events[..] else { panic!("{events:?}") };
    assert_eq!([&last["choices"], &last["usage"], done], [&json!([]), &usage, &json!("[DONE]")]);
    assert!(earlier.iter().all(|event| event["usage"].is_null() && event["choices"][0].is_object()));
}

#[test]
fn a_call_that_opens_inside_reasoning_is_not_lost() {
    let rig = Rig::new();
    rig.says(&format!("Hm.{}", calling(&["weather"]).replace("<|close|>response<|sep|>", "")));
    assert_eq!(parts(&rig, json!({"tools": [weather()]})), ("Hm.".into(), String::new(), vec!["weather".into()]));
}

#[test]
fn a_message_that_closes_inside_the_answer_leaks_no_marker() {
    let rig = Rig::new();
    rig.says(&format!("Hm.{THEN}Yes.<|close|>message<|sep|>"));
    assert_eq!(parts(&rig, json!({})), ("Hm.".into(), "Yes.".into(), vec![]));
}

#[test]
fn arguments_are_taken_as_an_object_or_a_string() {
    let rig = Rig::new();
    let prompt = rig.spelled_prompt(CHAT, &round_trip(json!({"city": "Oslo"})));
    assert!(prompt.contains(&format!("Look it up.{THEN}Checking.{}", calling(&["weather"]))), "{prompt}");
    assert_eq!(rig.spelled_prompt(CHAT, &round_trip("{\"city\": \"Oslo\"}".into())), prompt);
}

#[test]
fn limits_end_a_reply() {
    let rig = Rig::new();
    rig.says(&format!("one two three{}", calling(&["first", "second"])));
    let with =
        |key: &str, value: Value| parts(&rig, json!({"reasoning_effort": "none", "tools": [weather()], key: value}));
    assert_eq!(with("parallel_tool_calls", true.into()).2, ["first", "second"]);
    assert_eq!(with("parallel_tool_calls", false.into()).2, ["first"]);
    assert_eq!(with("stop", "o t".into()), (String::new(), "one tw".into(), vec![]));
    assert_eq!(with("stop", json!(["three!", " two"])).1, "one");
    for key in ["max_tokens", "max_completion_tokens"] {
        assert_eq!(with(key, rig.ids("one").len().into()).1, "one");
        assert_eq!(rig.post(CHAT, &hello(CHAT, json!({key: 1}))).json(200)["choices"][0]["finish_reason"], "length");
    }
}

#[test]
fn log_probabilities_cover_the_answer_alone() {
    let rig = Rig::new();
    rig.says(&format!("Hm.{THEN}aé b{}", calling(&["weather"])));
    let mut body = hello(CHAT, json!({"logprobs": true, "top_logprobs": 3, "stop": " bc"}));
    let whole = rig.post(CHAT, &body).json(200)["choices"][0]["logprobs"]["content"].take();
    let entries = whole.as_array().unwrap();
    let bytes = entries.iter().flat_map(|entry| entry["bytes"].as_array().unwrap());
    assert_eq!(json!(bytes.collect::<Vec<_>>()), json!("aé b".as_bytes()));
    for entry in entries {
        let found =
            [entry, &entry["top_logprobs"][0], &entry["top_logprobs"][1]].map(|entry| entry["logprob"].as_f64());
        assert!(found.iter().zip([0.75, 0.75, 0.25]).all(|(found, odds)| (found.unwrap().exp() - odds).abs() < 1e-5));
        assert!(entry["top_logprobs"].as_array().unwrap().iter().all(|other| other["logprob"].is_number()));
    }
    body["stream"] = true.into();
    let events = rig.post(CHAT, &body).events();
    let streamed = events.iter().filter_map(|event| event["choices"][0]["logprobs"]["content"].as_array()).flatten();
    assert!(streamed.eq(entries));
}

#[test]
fn effort_is_asked_for_in_each_clients_way() {
    let rig = Rig::new();
    let cases = [
        (json!({}), Some("max")),
        (json!({"reasoning_effort": "minimal"}), Some("low")),
        (json!({"reasoning_effort": "medium"}), Some("high")),
        (json!({"reasoning_effort": "none"}), None),
        (json!({"thinking": {"type": "enabled", "effort": "low"}}), Some("low")),
        (json!({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}), None),
        (json!({"chat_template_kwargs": {"enable_thinking": false}}), None),
        (json!({"chat_template_kwargs": {"thinking_effort": "high"}}), Some("high")),
    ];
    for (more, effort) in cases {
        let prompt = rig.spelled_prompt(CHAT, &hello(CHAT, more.clone()));
        let found = prompt.split_once("`thinking_effort=").map(|(_, rest)| rest.split('`').next().unwrap());
        assert_eq!((found, prompt.ends_with("think<|sep|>")), (effort, effort.is_some()), "{more}");
    }
}

#[test]
fn allowed_tools_withdraws_the_others() {
    let rig = Rig::new();
    let tools = json!([weather(), {"type": "function", "function": {"name": "clock"}}]);
    let allowed = json!({"mode": "required", "tools": [{"type": "function", "function": {"name": "weather"}}]});
    let narrowed = json!({"tools": tools, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}});
    let [narrowed, alone] = [narrowed, json!({"tools": [weather()], "tool_choice": "required"})]
        .map(|more| rig.spelled_prompt(CHAT, &hello(CHAT, more)));
    assert_eq!(narrowed, alone);
}
