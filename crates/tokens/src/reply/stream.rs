//! Two filters that hold back the end of a stream until it is clear what it is.

use std::mem::take;

/// Decodes UTF-8 in instalments, with the same result as [`String::from_utf8_lossy`] on the whole.
#[derive(Debug, Default)]
pub(super) struct Characters {
    /// The beginning of a character.
    held: Vec<u8>,
}

impl Characters {
    pub(super) fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend_from_slice(bytes);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.held.len() - if unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.held.drain(..ready).as_slice()).into_owned()
    }

    pub(super) fn flush(&mut self) -> String {
        String::from_utf8_lossy(&take(&mut self.held)).into_owned()
    }
}

/// Looks for any of several strings. The first to be complete wins, and of two that end together the longer.
#[derive(Debug)]
pub(super) struct Finder {
    needles: Vec<String>,
    /// The beginning of a needle.
    held: String,
    /// The needle that was found last.
    found: Option<String>,
}

impl Finder {
    pub(super) fn new(needles: &[String]) -> Self {
        Self {
            needles: needles.iter().filter(|needle| !needle.is_empty()).cloned().collect(),
            held: String::new(),
            found: None,
        }
    }

    /// Returns the text that certainly comes before any needle and, if one was found, the text after it.
    pub(super) fn push(&mut self, text: &str) -> (String, Option<String>) {
        let mut text = take(&mut self.held) + text;
        let found =
            self.needles.iter().filter_map(|needle| text.find(needle).map(|start| (start + needle.len(), start)));
        if let Some((end, start)) = found.min() {
            self.found = Some(text[start..end].to_owned());
            return (text[..start].to_owned(), Some(text[end..].to_owned()));
        }
        let begins_needle = |&start: &usize| self.needles.iter().any(|needle| needle.starts_with(&text[start..]));
        let ready = text.char_indices().map(|(start, _)| start).find(begins_needle).unwrap_or(text.len());
        self.held = text.split_off(ready);
        (text, None)
    }

    pub(super) fn found(&self) -> Option<&str> {
        self.found.as_deref()
    }

    pub(super) fn flush(&mut self) -> String {
        take(&mut self.held)
    }
}
