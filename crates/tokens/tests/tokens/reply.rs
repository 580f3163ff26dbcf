//! Generated ids to reasoning, answer and calls.

use dipper_tokens::{Call, Conversation, Piece, Reply};
use serde_json::json;

use crate::support::{Model, Whole, cases, fixture};

pub fn whole(reasoning: &str, answer: &str, calls: &[(&str, &str)]) -> Whole {
    let calls = calls.iter().map(|&(name, arguments)| Call { name: name.into(), arguments: arguments.into() });
    Whole { reasoning: reasoning.into(), answer: answer.into(), calls: calls.collect(), stopped: false }
}

/// Ways of generating the same reply as `ids`: those, and the ids with each token, then all, cut into single bytes.
pub fn splits(model: &Model, ids: &[u32], first_control: u32) -> Vec<Vec<u32>> {
    let id_of = |byte: &u8| (0..first_control).find(|&id| model.tokenizer.bytes_of(id) == [*byte]).unwrap();
    let cut =
        |id: u32| if id < first_control { model.tokenizer.bytes_of(id).iter().map(id_of).collect() } else { vec![id] };
    let mut splits = vec![ids.to_vec(), ids.iter().flat_map(|&id| cut(id)).collect()];
    splits.extend((0..ids.len()).map(|index| [&ids[..index], &cut(ids[index]), &ids[index + 1..]].concat()));
    splits
}

/// Writes XTML's three control tokens as `«`, `‹` and `»`.
fn xtml(model: &Model, text: &str) -> Vec<u32> {
    model
        .tokenizer
        .encode_raw(&text.replace('«', "<|open|>").replace('‹', "<|close|>").replace('»', "<|sep|>"))
        .unwrap()
}

const COMPLETE: &str = "Hm 河.‹think»«response»A 🐦.‹response»«tools»\
    «call tool=\"a&amp;&quot; tool=\" index=\"1\"»«argument key=\"k&amp;quot;\" type=\"string\"»12\n‹argument»\
    «argument key=\"n\" type=\"array\"»[1e2, null]‹argument»‹call»\
    «call tool=\"b\" index=\"2\"»«json type=\"object\"»{\"a\":‹json»‹call»‹tools»‹message»";

fn complete() -> Whole {
    whole("Hm 河.", "A 🐦.", &[("a&\" tool=", r#"{"k&quot;":"12\n","n":[1e2, null]}"#), ("b", r#"{"a":"#)])
}

#[test]
fn xtml_reads_alike_at_every_split() {
    let model = Model::open(&fixture("kimi"));
    for (thinking, text, expected) in [
        (true, COMPLETE, complete()),
        (false, "Yes.‹response»‹message»", whole("", "Yes.", &[])),
        (true, "a«tools»«call tool=\"f\" index=\"1\"»‹call»‹tools»", whole("a", "", &[("f", "{}")])),
        (true, "a«response»b‹message»", whole("a", "b", &[])),
        (true, "a‹think»b»[BOS]«other»c", whole("a", "bc", &[])),
        (false, "a«not a tag‹response»", whole("", "anot a tag", &[])),
        (
            false,
            "«call tool=\"f\"»«argument key=\"n\" type=\"number\"»two‹tools»",
            whole("", "", &[("f", r#"{"n":"two"}"#)]),
        ),
    ] {
        for ids in splits(&model, &xtml(&model, text), 900) {
            assert_eq!(model.read(model.reply(thinking, &[]), &ids), expected, "{text}");
        }
    }
}

#[test]
fn a_spelled_marker_is_text() {
    let model = Model::open(&fixture("kimi"));
    let text = "<|close|>think<|sep|><|open|>response<|sep|>";
    assert_eq!(model.read(model.reply(true, &[]), &model.tokenizer.encode(text).unwrap()), whole(text, "", &[]));
}

#[test]
fn a_reply_cut_anywhere_keeps_its_text_and_its_finished_calls() {
    let model = Model::open(&fixture("kimi"));
    let ids = splits(&model, &xtml(&model, COMPLETE), 900).swap_remove(1);
    for end in 0..=ids.len() {
        let spelled = model.spell(&ids[..end]);
        let body = |text: &str| text.split("<|close|>").next().unwrap().to_owned();
        let mut expected = complete();
        expected.reasoning = body(&spelled);
        expected.answer = spelled.split_once("<|open|>response<|sep|>").map(|(_, rest)| body(rest)).unwrap_or_default();
        expected.calls.truncate(spelled.matches("<|close|>call<|sep|>").count());
        assert_eq!(model.read(model.reply(true, &[]), &ids[..end]), expected, "{spelled}");
    }
}

#[test]
fn a_reply_renders_back_as_it_was_generated() {
    let model = Model::open(&fixture("kimi"));
    let Whole { reasoning, answer, calls, .. } = complete();
    let calls: Vec<_> =
        calls.iter().map(|call| json!({"function": {"name": call.name, "arguments": call.arguments}})).collect();
    let message = json!({"role": "assistant", "content": answer, "reasoning_content": reasoning, "tool_calls": calls});
    let conversation: Conversation = serde_json::from_value(json!({"messages": [message]})).unwrap();
    assert!(model.spell(&model.render(&conversation).unwrap()).contains(&model.spell(&xtml(&model, COMPLETE))));
}

#[test]
fn any_ids_give_the_lossy_decoding() {
    let model = Model::open(&fixture("kimi"));
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..2000 {
        let ids: Vec<u32> = (0..12).map(|_| random.u32(..900)).collect();
        assert_eq!(model.read(model.reply(true, &[]), &ids), whole(&model.spell(&ids), "", &[]));
        let ids: Vec<u32> = ids.iter().map(|&id| if random.bool() { id % 256 } else { random.u32(..1200) }).collect();
        assert_eq!(model.read(Reply::raw(&[]), &ids), whole("", &model.spell(&ids), &[]));
    }
}

#[test]
fn the_answer_ends_before_the_first_stop_string() {
    let model = Model::open(&fixture("kimi"));
    let mut random = fastrand::Rng::with_seed(3);
    let mut word = |length| (0..length).map(|_| ["a", "ab", " ", "河"][random.usize(..4)]).collect::<String>();
    for _ in 0..300 {
        let (text, stops) = (word(10), [word(4), word(2), word(3), String::new()]);
        let stop_start =
            |end: usize| stops[..3].iter().filter_map(|stop| text.get(..end)?.strip_suffix(stop)).map(str::len).min();
        let start = (0..=text.len()).find_map(stop_start);
        let expected = Whole { stopped: start.is_some(), ..whole("", &text[..start.unwrap_or(text.len())], &[]) };
        for ids in splits(&model, &model.tokenizer.encode(&text).unwrap(), 900) {
            assert_eq!(model.read(Reply::raw(&stops), &ids), expected, "{text:?} {stops:?}");
        }
    }
}

#[test]
fn only_what_may_begin_a_stop_string_is_held_back() {
    let model = Model::open(&fixture("kimi"));
    let mut reply = Reply::raw(&["xy".into()]);
    let pieces =
        ["a", "x", "x", "b"].map(|text| reply.push(model.tokenizer.encode(text).unwrap()[0], &model.tokenizer));
    let answer = |text: &str| vec![Piece::Answer(text.into())];
    assert_eq!(pieces, [answer("a"), vec![], answer("x"), answer("xb")]);
}

#[test]
fn stop_strings_apply_only_to_the_answer() {
    let model = Model::open(&fixture("kimi"));
    let ids = xtml(&model, COMPLETE);
    assert_eq!(model.read(model.reply(true, &["Hm", "null", "call", ".!"]), &ids), complete());
    assert_eq!(model.read(model.reply(true, &["."]), &ids), Whole { stopped: true, ..whole("Hm 河.", "A 🐦", &[]) });
}

#[test]
fn think_tokens_set_reasoning_apart() {
    let model = Model::open(&fixture("byte-level"));
    for (text, expected) in [
        ("\n<think>\nHm 河.\n</think>\n\nA <think>.", whole("Hm 河.\n", "A <think>.", &[])),
        ("<think>cut", whole("cut", "", &[])),
        (" \nPlain </think>", whole("", " \nPlain </think>", &[])),
        (" ", whole("", " ", &[])),
    ] {
        for ids in splits(&model, &model.tokenizer.encode_raw(text).unwrap(), 450) {
            assert_eq!(model.read(model.reply(true, &[]), &ids), expected, "{text:?}");
        }
    }
    let spelled = ["<th", "ink>a"].map(|text| model.tokenizer.encode(text).unwrap()).concat();
    assert_eq!(model.read(model.reply(true, &[]), &spelled), whole("", "<think>a", &[]));
}

/// This model's markers are several tokens each, and its template opens the reasoning unless thinking is off.
#[test]
fn spelled_think_markers_set_reasoning_apart() {
    let model = Model::open(&fixture("byte-fallback"));
    for (thinking, text, expected) in [
        (true, "Hm </th 河</think>\n\nA.", whole("Hm </th 河", "A.", &[])),
        (true, "cut</thi", whole("cut</thi", "", &[])),
        (false, "<think>\nHm</think>A", whole("Hm", "A", &[])),
        (false, "<this>", whole("", "<this>", &[])),
    ] {
        for ids in splits(&model, &model.tokenizer.encode(text).unwrap(), u32::MAX) {
            assert_eq!(model.read(model.reply(thinking, &[]), &ids), expected, "{text:?}");
        }
    }
}

#[test]
fn every_decoder_streams_what_the_oracle_decodes() {
    for name in ["byte-level", "byte-fallback", "metaspace"] {
        let model = Model::open(&fixture(name));
        for case in cases(name).texts {
            // The oracle leaves out `<unk>`.
            let answer = model.read(model.reply(false, &[]), &case.ids).answer.replace("<unk>", "");
            assert_eq!(Some(answer), case.decoded, "{name}");
        }
    }
}

#[test]
fn a_raw_continuation_keeps_its_first_space() {
    let model = Model::open(&fixture("byte-fallback"));
    assert_eq!(model.read(Reply::raw(&[]), &model.tokenizer.encode("the").unwrap()).answer, " the");
}
