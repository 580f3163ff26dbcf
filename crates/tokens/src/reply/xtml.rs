//! Reads Kimi K3's reply. Structure is recognised by token id, never by spelling.
//!
//! The model does not always close what it opens, so no tag depends on an earlier one having been closed.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::stream::Characters;
use super::{Call, Piece, Section};
use crate::Tokenizer;
use crate::chat::Xtml;

const TAGS: [&str; 7] = ["message", "think", "response", "tools", "call", "argument", "json"];

/// Bytes. A tag holds at most a function's or an argument's name; a longer one is text after a stray control token.
const TAG_LIMIT: usize = 4096;

#[derive(Debug)]
pub(super) struct XtmlReader {
    control: Xtml,
    characters: Characters,
    /// The tag whose separator has not come yet.
    tag: Option<Tag>,
    channel: Channel,
    call: Option<OpenCall>,
}

#[derive(Debug)]
struct Tag {
    opens: bool,
    text: String,
}

#[derive(Debug)]
enum Channel {
    Reasoning,
    Answer,
    Tools,
}

#[derive(Debug)]
struct OpenCall {
    name: String,
    /// Each finished argument, as `"key":value`.
    members: Vec<String>,
    /// The whole object, where the model wrote it as one `json` element.
    object: Option<String>,
    /// The element that is being read: its opening tag and its text so far.
    element: Option<(Tag, String)>,
}

impl XtmlReader {
    pub(super) fn new(control: Xtml, thinking: bool) -> Self {
        let channel = if thinking { Channel::Reasoning } else { Channel::Answer };
        Self { control, characters: Characters::default(), tag: None, channel, call: None }
    }

    pub(super) fn section(&self) -> Section {
        match (&self.tag, &self.channel) {
            (None, Channel::Reasoning) => Section::Reasoning,
            (None, Channel::Answer) => Section::Answer,
            _ => Section::Other,
        }
    }

    pub(super) fn push(&mut self, id: u32, tokenizer: &Tokenizer, pieces: &mut Vec<Piece>) {
        if id == self.control.open || id == self.control.close {
            self.finish(pieces);
            self.tag = Some(Tag { opens: id == self.control.open, text: String::new() });
        } else if id == self.control.separator {
            let rest = self.characters.flush();
            self.text(rest, pieces);
            if let Some(tag) = self.tag.take() {
                self.apply(tag, pieces);
            }
        } else if !tokenizer.is_special(id) {
            let text = self.characters.push(tokenizer.bytes_of(id));
            self.text(text, pieces);
        }
    }

    /// Ends the text so far. Of a tag that lacks its separator, only what cannot be a marker is kept, as text.
    pub(super) fn finish(&mut self, pieces: &mut Vec<Piece>) {
        let rest = self.characters.flush();
        self.text(rest, pieces);
        match self.tag.take() {
            Some(tag) if !TAGS.iter().any(|name| name.starts_with(&tag.text) || *name == tag.name()) => {
                self.text(tag.text, pieces);
            }
            _ => {}
        }
    }

    fn text(&mut self, text: String, pieces: &mut Vec<Piece>) {
        if let Some(tag) = &mut self.tag {
            tag.text.push_str(&text);
            if let Some(tag) = self.tag.take_if(|tag| tag.text.len() > TAG_LIMIT) {
                self.text(tag.text, pieces);
            }
            return;
        }
        match self.channel {
            Channel::Reasoning => pieces.push(Piece::Reasoning(text)),
            Channel::Answer => pieces.push(Piece::Answer(text)),
            Channel::Tools => {
                if let Some(OpenCall { element: Some((_, body)), .. }) = &mut self.call {
                    body.push_str(&text);
                }
            }
        }
    }

    fn apply(&mut self, tag: Tag, pieces: &mut Vec<Piece>) {
        if let ("argument" | "json", Some(call)) = (tag.name(), &mut self.call) {
            call.end_element();
            call.element = tag.opens.then(|| (tag, String::new()));
            return;
        }
        self.channel = match (tag.name(), tag.opens) {
            ("think", true) => Channel::Reasoning,
            ("tools", true) | ("call", _) => Channel::Tools,
            ("think" | "tools" | "message", false) | ("response", _) => Channel::Answer,
            _ => return,
        };
        pieces.extend(self.call.take().map(OpenCall::end));
        if tag.opens && tag.name() == "call" {
            self.call =
                tag.attribute("tool").map(|name| OpenCall { name, members: Vec::new(), object: None, element: None });
        }
    }
}

impl Tag {
    fn name(&self) -> &str {
        self.text.split_whitespace().next().unwrap_or_default()
    }

    /// A value holds no quote, so the text between quotes alternates between keys and values.
    fn attribute(&self, key: &str) -> Option<String> {
        let mut parts = self.text.split('"');
        let mut pairs = std::iter::from_fn(|| parts.next().zip(parts.next()));
        let (_, value) =
            pairs.find(|(before, _)| before.rsplit(' ').next().and_then(|word| word.strip_suffix('=')) == Some(key))?;
        Some(value.replace("&quot;", "\"").replace("&amp;", "&"))
    }
}

impl OpenCall {
    /// Values keep the model's own spelling, so that the call renders to the same ids when it comes back as history.
    fn end_element(&mut self) {
        let Some((tag, body)) = self.element.take() else { return };
        if tag.name() == "json" {
            self.object = Some(body);
        } else if let Some(key) = tag.attribute("key") {
            let is_json = tag.attribute("type").is_some_and(|kind| kind != "string")
                && serde_json::from_str::<IgnoredAny>(&body).is_ok();
            let value = if is_json { body } else { Value::from(body).to_string() };
            self.members.push(format!("{}:{value}", Value::from(key)));
        }
    }

    fn end(mut self) -> Piece {
        self.end_element();
        let arguments = self.object.unwrap_or_else(|| format!("{{{}}}", self.members.join(",")));
        Piece::Call(Call { name: self.name, arguments })
    }
}
