//! JSON as Python's `json.dumps` writes it, which is what models saw in training.

use serde_json::Value;

use crate::tokenizer::shield;

/// The arguments of `json.dumps`.
pub(super) struct Style<'a> {
    pub indent: Option<&'a str>,
    pub item_separator: &'a str,
    pub key_separator: &'a str,
    pub sort_keys: bool,
    pub ensure_ascii: bool,
}

impl Style<'_> {
    pub(super) const SPACED: Style<'static> =
        Style { indent: None, item_separator: ", ", key_separator: ": ", sort_keys: false, ensure_ascii: false };
    pub(super) const COMPACT_SORTED: Style<'static> =
        Style { item_separator: ",", key_separator: ":", sort_keys: true, ..Self::SPACED };

    pub(super) fn dumps(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(value, 0, &mut out);
        out
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        let (brackets, members): (_, Vec<_>) = match value {
            Value::Array(items) => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Value::Object(entries) => {
                let mut entries: Vec<_> = entries.iter().map(|(key, item)| (Some(key), item)).collect();
                if self.sort_keys {
                    entries.sort_unstable_by_key(|&(key, _)| key);
                }
                (['{', '}'], entries)
            }
            Value::String(text) => return self.write_string(text, out),
            Value::Number(number) if number.is_f64() => return out.extend(number.as_f64().map(float)),
            _ => return out.push_str(&value.to_string()),
        };
        out.push(brackets[0]);
        for (index, &(key, item)) in members.iter().enumerate() {
            if index > 0 {
                out.push_str(self.item_separator);
            }
            self.break_line(depth + 1, out);
            if let Some(key) = key {
                self.write_string(key, out);
                out.push_str(self.key_separator);
            }
            self.write(item, depth + 1, out);
        }
        if !members.is_empty() {
            self.break_line(depth, out);
        }
        out.push(brackets[1]);
    }

    fn break_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(indent, depth));
        }
    }

    fn write_string(&self, text: &str, out: &mut String) {
        for character in Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' && !shield::is_digit(character) {
                out.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                out.push(character);
            }
        }
    }
}

/// Rust and Python turn to an exponent at the same sizes, but Python gives it a sign and two digits.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
