//! The log: one line for each thing that happens.

use std::fmt::Display;
use std::sync::Arc;

/// Where lines go.
#[derive(Clone)]
pub struct Log(Arc<dyn Fn(&str) + Send + Sync>);

impl Log {
    /// `write` gets each line without its end.
    pub fn new(write: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self(Arc::new(write))
    }

    /// A line may quote a client, whose text must neither start another line nor command a terminal.
    pub(crate) fn line(&self, line: impl Display) {
        let mut plain = String::new();
        for character in shortened(&line.to_string()).chars() {
            match character {
                '\\' | '\'' | '"' => plain.push(character),
                _ => plain.extend(character.escape_debug()),
            }
        }
        (self.0)(&plain);
    }
}

/// A message that may quote megabytes of a request, without its middle.
pub fn shortened(message: &str) -> String {
    const KEPT_AT_EACH_END: usize = 400;
    if message.len() <= 2 * KEPT_AT_EACH_END + 8 {
        return message.to_owned();
    }
    let [head, tail] = [KEPT_AT_EACH_END, message.len() - KEPT_AT_EACH_END].map(|at| message.floor_char_boundary(at));
    format!("{}…{}", &message[..head], &message[tail..])
}
