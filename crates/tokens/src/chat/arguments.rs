//! A function call's arguments as XTML shows them.

use serde::de::IgnoredAny;
use serde_json::{Deserializer, Map, Value};

use super::python_json::Style;
use crate::calls::schema::Kind;

#[derive(Debug, PartialEq)]
pub(super) struct Argument {
    pub key: String,
    /// The name of the value's JSON type.
    pub kind: &'static str,
    /// A string as it is, anything else as JSON.
    pub text: String,
}

impl Argument {
    fn new(key: String, json: &str) -> Option<Self> {
        let kind = Kind::of_text(json);
        let text = if kind == Kind::String { decode_string(json)? } else { json.into() };
        Some(Self { key, kind: kind.name(), text })
    }
}

pub(super) fn from_object(object: &Map<String, Value>) -> Vec<Argument> {
    object.iter().filter_map(|(key, value)| Argument::new(key.clone(), &Style::SPACED.dumps(value))).collect()
}

/// The members of the JSON object at the start of `source`, each value in its own words. Repeated keys repeat.
pub(super) fn from_source(source: &str) -> Option<Vec<Argument>> {
    let mut cursor = Cursor { source, strict: to_strict(source), offset: 0 };
    let mut arguments = Vec::new();
    cursor.expect(b'{')?;
    while cursor.expect(b'}').is_none() {
        if !arguments.is_empty() {
            cursor.expect(b',')?;
        }
        let key = decode_string(cursor.value()?)?;
        cursor.expect(b':')?;
        arguments.push(Argument::new(key, cursor.value()?)?);
    }
    Some(arguments)
}

/// Finds its way in `strict`, and quotes from the same offsets of `source`.
struct Cursor<'a> {
    source: &'a str,
    strict: Vec<u8>,
    offset: usize,
}

impl<'a> Cursor<'a> {
    fn skip_space(&mut self) {
        self.offset += self.strict[self.offset..].iter().take_while(|byte| b" \t\r\n".contains(byte)).count();
    }

    fn expect(&mut self, byte: u8) -> Option<()> {
        self.skip_space();
        (self.strict.get(self.offset) == Some(&byte)).then(|| self.offset += 1)
    }

    fn value(&mut self) -> Option<&'a str> {
        self.skip_space();
        let start = self.offset;
        let mut values = Deserializer::from_slice(&self.strict[start..]).into_iter::<IgnoredAny>();
        values.next()?.ok()?;
        self.offset += values.byte_offset();
        self.source.get(start..self.offset)
    }
}

/// Python also accepts control characters in strings, `NaN` and `Infinity`. Puts JSON of equal length in their place.
fn to_strict(source: &str) -> Vec<u8> {
    let mut bytes = source.as_bytes().to_vec();
    let (mut index, mut in_string) = (0, false);
    while let Some(&byte) = bytes.get(index) {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => index += 1,
            (true, ..b' ') => bytes[index] = b' ',
            (true, _) => {}
            (false, _) => {
                let words = ["NaN", "Infinity", "-Infinity"];
                if let Some(word) = words.iter().find(|word| bytes[index..].starts_with(word.as_bytes())) {
                    let empty_array = format!("[{}]", " ".repeat(word.len() - 2));
                    bytes[index..][..word.len()].copy_from_slice(empty_array.as_bytes());
                }
            }
        }
        index += 1;
    }
    bytes
}

fn decode_string(json: &str) -> Option<String> {
    let mut strict = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            ..' ' => strict.push_str(&format!("\\u{:04x}", character as u32)),
            _ => strict.push(character),
        }
    }
    serde_json::from_str(&strict).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_their_source_text() {
        let source = " {\"n\":1e2 , \"n\": -Infinity,\"xs\":[NaN,\"}\"],\"é\\n\":\"a\n\\u00e9\\\" NaN\",\
            \"o\":{ },\"t\":true} tail\"";
        let found = from_source(source).unwrap();
        let found: Vec<_> = found.iter().map(|found| (found.key.as_str(), found.kind, found.text.as_str())).collect();
        let expected = [
            ("n", "number", "1e2"),
            ("n", "number", "-Infinity"),
            ("xs", "array", "[NaN,\"}\"]"),
            ("é\n", "string", "a\né\" NaN"),
            ("o", "object", "{ }"),
            ("t", "boolean", "true"),
        ];
        assert_eq!(found, expected);
        assert_eq!(from_source("{ }"), Some(vec![]));
    }

    #[test]
    fn anything_but_an_object_is_turned_down() {
        for source in
            [" ", "[1]", "{", "{\"a\":", "{\"a\":1,}", "{,}", "{1:2}", "{\"a\":1NaN}", "{\"a\":\"\\", "{\"a\":é}"]
        {
            assert_eq!(from_source(source), None, "{source}");
        }
        assert_eq!(from_source(&format!("{{\"a\":{}", "[".repeat(1_000_000))), None);
    }
}
