//! `/v1/messages`.

use serde_json::{Value, json};

use crate::chat::{round_trip, weather};
use crate::rig::{CACHED, CHAT, MESSAGES, Rig, THEN, calling, hello, joined, types};

fn tools() -> Value {
    json!([{"name": "weather", "description": "Now.", "input_schema": weather()["function"]["parameters"]}])
}

#[test]
fn claude_codes_request_gives_the_prompt_of_the_chat_api() {
    let rig = Rig::new();
    let body = json!({
        "model": "claude-any", "max_tokens": 32000, "metadata": {"user_id": "u"}, "tools": tools(),
        "thinking": {"type": "adaptive"}, "output_config": {"effort": "max"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "system": [
            {"type": "text", "text": "Be brief."},
            {"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}},
        ],
        "messages": [
            {"role": "user", "content": "Oslo?"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Look it up.", "signature": "s"},
                {"type": "text", "text": "Checking."},
                {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Rain."}]},
                {"type": "text", "text": "And so?"},
            ]},
        ],
    });
    let expected = rig.spelled_prompt(CHAT, &round_trip(json!({"city": "Oslo"})));
    assert_eq!(rig.spelled_prompt("/v1/messages?beta=true", &body), expected);
    let count = rig.post("/v1/messages/count_tokens", &body).json(200);
    assert_eq!(count, json!({"input_tokens": rig.prompt(MESSAGES, &body).len()}));
}

#[test]
fn a_changing_checksum_does_not_reach_the_prompt() {
    let rig = Rig::new();
    let prompt = |system: Value| rig.spelled_prompt(MESSAGES, &hello(MESSAGES, json!({"system": system})));
    let expected = prompt("You are kind; x=1; very.".into());
    for checksum in ["defa0", "1c8b4"] {
        let header = format!("x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch={checksum};");
        let blocks = json!([{"type": "text", "text": header}, {"type": "text", "text": "You are kind; x=1; very."}]);
        assert_eq!(prompt(blocks), expected);
        assert_eq!(prompt(format!("{header}You are kind; x=1; very.").into()), expected);
    }
}

#[test]
fn changing_counts_of_tokens_do_not_reach_the_prompt_unless_a_user_quotes_them() {
    let rig = Rig::new();
    let marker = |count: u32| format!("<total_tokens>{count} tokens left</total_tokens>");
    let user = json!({"role": "user", "content": marker(1)});
    let expected = rig.spelled_prompt(MESSAGES, &json!({"system": "Mind <total_tokens>.", "messages": [user]}));
    assert!(expected.contains(&marker(1)) && expected.contains("Mind <total_tokens>."));
    let system = format!("Mind <total_tokens>.\n\n{}\n\n{}", marker(14_999_436), marker(14_998_000));
    let body = json!({"system": system, "messages": [user, {"role": "system", "content": marker(7)}]});
    assert_eq!(rig.spelled_prompt(MESSAGES, &body), expected);
    assert!(rig.has_logged(&format!("after {} tokens", CACHED + 1)), "{:?}", rig.log());
}

#[test]
fn blocks_are_the_same_whole_and_streamed() {
    let rig = Rig::new();
    rig.says(&format!("Hm.{THEN}Checking.{}", calling(&["weather"])));
    let mut body = hello(MESSAGES, json!({"tools": tools(), "thinking": {"type": "enabled", "budget_tokens": 1024}}));
    let whole = rig.post(MESSAGES, &body).json(200);
    let content = json!([
        {"type": "thinking", "thinking": "Hm.", "signature": "dipper"},
        {"type": "text", "text": "Checking."},
        {"type": "tool_use", "id": whole["content"][2]["id"].as_str().unwrap(), "name": "weather", "input": {"city": "Oslo"}},
    ]);
    assert_eq!([&whole["content"], &whole["stop_reason"]], [&content, &json!("tool_use")]);
    let fresh = rig.state().prompts[0].len() - CACHED;
    assert_eq!([&whole["usage"]["input_tokens"], &whole["usage"]["cache_read_input_tokens"]], [fresh, CACHED]);

    body["stream"] = true.into();
    let events = rig.post(MESSAGES, &body).events();
    let block = ["content_block_start", "content_block_delta", "content_block_stop"];
    assert_eq!(types(&events), [&["message_start"][..], &block.repeat(3), &["message_delta", "message_stop"]].concat());
    let mut indices: Vec<_> = events.iter().filter_map(|event| event["index"].as_u64()).collect();
    indices.dedup();
    assert_eq!(indices, [0, 1, 2]);
    let deltas = ["thinking", "signature", "text", "partial_json"].map(|key| joined(&events, &format!("/delta/{key}")));
    assert_eq!(deltas, ["Hm.", "dipper", "Checking.", "{\"city\":\"Oslo\"}"]);
    let last = &events[events.len() - 2];
    assert_eq!([&last["usage"], &last["delta"]["stop_reason"]], [&whole["usage"], &whole["stop_reason"]]);
}

#[test]
fn the_reason_to_stop_is_named() {
    let rig = Rig::new();
    rig.says("one two");
    let cases = [
        (json!({}), json!(["one two", "end_turn", null])),
        (json!({"stop_sequences": ["x", " t"]}), json!(["one", "stop_sequence", " t"])),
        (json!({"max_tokens": rig.ids("one").len()}), json!(["one", "max_tokens", null])),
    ];
    for (more, expected) in cases {
        let reply = rig.post(MESSAGES, &hello(MESSAGES, more)).json(200);
        assert_eq!(json!([reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]]), expected);
    }
}

#[test]
fn choices_and_formats_mean_what_they_do_in_the_chat_api() {
    let rig = Rig::new();
    let schema = json!({"type": "object", "properties": {"a": {"type": "boolean"}}});
    let cases = [
        (
            json!({"tools": tools(), "tool_choice": {"type": "any"}}),
            json!({"tools": [weather()], "tool_choice": "required"}),
        ),
        (
            json!({"output_config": {"format": {"type": "json_schema", "schema": schema}}}),
            json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}),
        ),
    ];
    for (ours, mut theirs) in cases {
        theirs["reasoning_effort"] = "none".into();
        assert_eq!(
            rig.spelled_prompt(MESSAGES, &hello(MESSAGES, ours)),
            rig.spelled_prompt(CHAT, &hello(CHAT, theirs))
        );
    }
}
