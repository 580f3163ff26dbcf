//! The key, other sites' pages, and text that must stay text.

use std::net::IpAddr;

use dipper_server::Access;
use serde_json::json;

use crate::rig::{CHAT, MESSAGES, RESPONSES, ROUTES, Rig, fixture, hello, joined};

#[test]
fn the_key_guards_every_route_but_health_and_is_never_logged() {
    let rig = Rig::with(|server| server.access.require_key("open-sesame\r\n").unwrap());
    let wrong = [
        &[][..],
        &["Authorization: Bearer open-sesam"],
        &["x-api-key: open-sesame1"],
        &["Authorization: Basic open-sesame"],
    ];
    let right = [
        &["Authorization: Bearer open-sesame"][..],
        &["authorization: bearer open-sesame"],
        &["Authorization: Bearer other", "X-Api-Key: open-sesame"],
    ];
    let posts = ROUTES.into_iter().chain(["/v1/messages/count_tokens"]);
    let posts = posts.map(|route| (format!("POST {route}?key=open-sesame"), hello(route, json!({})).to_string()));
    let gets =
        ["/v1/models", "/v1/models/makers/tiny", "/metrics"].map(|route| (format!("GET {route}"), String::new()));
    for (line, body) in posts.chain(gets) {
        for headers in wrong {
            let reply = rig.send(&line, headers, body.as_bytes()).json(401);
            assert!(reply["error"]["type"] == "authentication_error" && !reply.to_string().contains("sesam"));
        }
        right.iter().for_each(|headers| assert_eq!(rig.send(&line, headers, body.as_bytes()).status, 200, "{line}"));
    }
    rig.get("/health").json(200);
    assert!(rig.has_logged("401") && !rig.has_logged("sesam"));
}

#[test]
fn only_loopback_is_closed_without_a_key() {
    let mut access = Access::default();
    let is_open = |access: &Access, address: &str| access.is_open_at(address.parse::<IpAddr>().unwrap());
    let beyond = ["0.0.0.0", "::", "192.0.2.1", "::ffff:192.0.2.1"];
    assert!(["127.0.0.1", "127.1.2.3", "::1", "::ffff:127.0.0.1"].iter().all(|address| !is_open(&access, address)));
    assert!(["", " ", "two words", "é"].iter().all(|key| access.require_key(key).is_err()));
    assert!(beyond.iter().all(|address| is_open(&access, address)));
    access.require_key("k").unwrap();
    assert!(beyond.iter().all(|address| !is_open(&access, address)));
}

#[test]
fn other_sites_are_kept_out() {
    let rig = Rig::with(|server| {
        server.access.allow_origin("HTTPS://Friend.example:443/").unwrap();
        server.access.allow_host("Studio.example").unwrap();
    });
    let own = format!("Origin: http://{}", rig.0);
    let cases = [
        (&[own.as_str()][..], 200),
        (&["Host: LocalHost:1", "Origin: http://localhost:1"], 200),
        (&["Host: [::1]:1"], 200),
        (&["Host: studio.example", "Origin: https://studio.example"], 200),
        (&["Origin: https://friend.example", "Sec-Fetch-Site: cross-site"], 200),
        (&["Sec-Fetch-Site: cross-site", "Sec-Fetch-Dest: document"], 200),
        (&["Sec-Fetch-Site: same-origin", "Sec-Fetch-Dest: video"], 200),
        (&["Origin: https://other.example"], 403),
        (&["Origin: http://friend.example"], 403),
        (&["Origin: https://friend.example.other.example"], 403),
        (&["Origin: null"], 403),
        (&["Host: localhost:1", "Origin: http://localhost:2"], 403),
        (&["Host: other.example", "Origin: http://other.example"], 403),
        (&["Host: localhost.other.example"], 403),
        (&["Host: other.example@localhost"], 403),
        (&["Host: "], 403),
        (&["Sec-Fetch-Site: cross-site", "Sec-Fetch-Dest: video"], 403),
        (&["Sec-Fetch-Site: same-site", "Sec-Fetch-Dest: iframe"], 403),
    ];
    let body = hello(CHAT, json!({})).to_string();
    for (headers, status) in cases {
        for line in ["GET /health", "POST /v1/chat/completions"] {
            let reply = rig.send(line, headers, body.as_bytes());
            let shared_with = headers.contains(&"Origin: https://friend.example").then_some("https://friend.example");
            assert_eq!(
                (reply.status, reply.header("access-control-allow-origin")),
                (status, shared_with),
                "{headers:?}"
            );
        }
    }
    for origin in ["*", "null", "friend.example", "https://friend.example/page", "https://*.example"] {
        assert!(Access::default().allow_origin(origin).is_err(), "{origin}");
    }
}

#[test]
fn an_allowed_origin_asks_first_without_the_key() {
    let rig = Rig::with(|server| {
        server.access.require_key("k").unwrap();
        server.access.allow_origin("app://notes").unwrap();
    });
    let ask = |origin| rig.send("OPTIONS /v1/messages", &[origin, "Access-Control-Request-Headers: x-api-key"], b"");
    let reply = ask("Origin: app://notes");
    assert_eq!((reply.status, reply.header("access-control-allow-headers")), (204, Some("x-api-key")));
    assert_eq!(ask("Origin: app://other").status, 403);
    let reply = rig.send("POST /v1/messages", &["Origin: app://notes"], b"{}");
    assert_eq!((reply.status, reply.header("access-control-allow-origin")), (401, Some("app://notes")));
}

#[test]
fn spellings_of_control_tokens_stay_text() {
    for (name, spelling) in [("k3", "<|end_of_msg|>"), ("k3", "<|open|>"), ("granite", "<|start_of_role|>")] {
        let rig = Rig::of(&fixture(name), |_| {});
        let [control] = rig.ids(spelling)[..] else { panic!("{spelling} is no control token") };
        let bodies = |text: &str| {
            let turns = json!([{"role": "system", "content": text}, {"role": "assistant", "content": text}, {"role": "user", "content": text}]);
            let result = json!({"type": "tool_result", "tool_use_id": "a", "content": text});
            let call = json!({"type": "tool_use", "id": "a", "name": text, "input": {text: text}});
            let blocks = json!([{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]);
            [
                (CHAT, json!({"messages": turns})),
                (RESPONSES, json!({"input": turns})),
                (MESSAGES, json!({"messages": blocks})),
            ]
        };
        let count = |(route, body)| rig.prompt(route, &body).iter().filter(|&&id| id == control).count();
        assert_eq!(bodies(spelling).map(count), bodies("plain").map(count), "{spelling}");
    }
}

#[test]
fn clients_and_models_write_neither_lines_of_the_log_nor_events() {
    let rig = Rig::new();
    let text = "a\r\n\ndata: [DONE]\n\n\u{1b}[2J\u{202e}\u{2028}";
    rig.post(CHAT, &hello(CHAT, json!({text: 1}))).json(400);
    rig.post(CHAT, &hello(CHAT, json!({"top_p": text.repeat(1000)}))).json(400);
    rig.post(RESPONSES, &hello(RESPONSES, json!({"tools": [{"type": text}]}))).json(200);
    let quotes: Vec<String> = rig.log().into_iter().filter(|line| line.contains("[DONE]")).collect();
    assert_eq!(quotes.len(), 3);
    assert!(
        quotes.iter().all(|line| line.len() < 2000 && !line.contains(['\r', '\n', '\u{1b}', '\u{202e}', '\u{2028}']))
    );

    let events = rig.says(text).post(CHAT, &hello(CHAT, json!({"stream": true}))).events();
    assert_eq!(joined(&events, "/choices/0/delta/reasoning_content"), text);
}
