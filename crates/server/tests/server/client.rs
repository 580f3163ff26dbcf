//! A plain HTTP client, which sends exactly what it is given and shows exactly what came.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use serde_json::Value;

/// No test is meant to wait this long.
const DEADLINE: Duration = Duration::from_secs(60);

/// Waits for something that another thread or process does.
#[track_caller]
pub fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < DEADLINE, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[derive(Clone, Copy)]
pub struct Client(pub SocketAddr);

impl Client {
    pub fn connect(self) -> TcpStream {
        let stream = TcpStream::connect(self.0).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream
    }

    /// Sends a request such as `GET /health`, and leaves the reply unread. `headers` may replace the usual ones.
    pub fn begin(self, line: &str, headers: &[&str], body: &[u8]) -> TcpStream {
        let usual = [format!("Host: {}", self.0), format!("Content-Length: {}", body.len())];
        let is_replaced = |usual: &str| headers.iter().any(|given| given.split(':').next() == usual.split(':').next());
        let usual = usual.iter().map(String::as_str).filter(|usual| !is_replaced(usual));
        let head: String = usual.chain(headers.iter().copied()).map(|header| format!("{header}\r\n")).collect();
        let mut stream = self.connect();
        stream.write_all(&[format!("{line} HTTP/1.1\r\n{head}\r\n").as_bytes(), body].concat()).unwrap();
        stream
    }

    pub fn send(self, line: &str, headers: &[&str], body: &[u8]) -> Reply {
        Reply::of(self.begin(line, headers, body))
    }

    pub fn get(self, path: &str) -> Reply {
        self.send(&format!("GET {path}"), &[], b"")
    }

    pub fn post(self, path: &str, body: &Value) -> Reply {
        self.send(&format!("POST {path}"), &[], body.to_string().as_bytes())
    }

    /// The value of one sample of `/metrics`.
    pub fn metric(self, name: &str) -> Option<f64> {
        let page = self.get("/metrics").text();
        page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }
}

/// A reply whose headers have come.
pub struct Reply {
    pub status: u16,
    headers: Vec<String>,
    stream: BufReader<TcpStream>,
}

impl Reply {
    pub fn of(stream: TcpStream) -> Self {
        let mut stream = BufReader::new(stream);
        let mut lines = stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let status = lines.next().expect("a status line")[9..12].parse().unwrap();
        Self { status, headers: lines.collect(), stream }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The next chunk, which at the end is empty. None if the body breaks off.
    pub fn chunk(&mut self) -> Option<String> {
        let mut line = String::new();
        self.stream.read_line(&mut line).ok()?;
        let size = usize::from_str_radix(line.trim(), 16).ok()?;
        Some(self.bytes(size + 2)?[..size].to_owned())
    }

    fn bytes(&mut self, count: usize) -> Option<String> {
        let mut bytes = vec![0; count];
        self.stream.read_exact(&mut bytes).ok()?;
        Some(String::from_utf8(bytes).unwrap())
    }

    /// The rest of the body.
    pub fn text(mut self) -> String {
        match self.header("content-length") {
            Some(length) => self.bytes(length.parse().unwrap()).unwrap(),
            None => std::iter::from_fn(|| Some(self.chunk().expect("a whole body")).filter(|chunk| !chunk.is_empty()))
                .collect(),
        }
    }

    #[track_caller]
    pub fn json(self, expected_status: u16) -> Value {
        let (status, kind, text) = (self.status, self.header("content-type").map(str::to_owned), self.text());
        assert_eq!((status, kind.as_deref()), (expected_status, Some("application/json")), "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The data of the remaining events, with `[DONE]` as a string. An event's name must be its data's `type`.
    #[track_caller]
    pub fn events(self) -> Vec<Value> {
        let (kind, text) = (self.header("content-type").map(str::to_owned), self.text());
        assert_eq!(kind.as_deref(), Some("text/event-stream"), "{text}");
        let event = |event: &str| {
            let field = |name| event.lines().find_map(|line| line.strip_prefix(name));
            let data = field("data: ")?;
            let data: Value = if data == "[DONE]" { data.into() } else { serde_json::from_str(data).unwrap() };
            assert_eq!(field("event: "), data["type"].as_str());
            Some(data)
        };
        text.split_terminator("\n\n").filter_map(event).collect()
    }
}
