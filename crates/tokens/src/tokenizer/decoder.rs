//! The `decoder` of a `tokenizer.json`, as a rule that gives each token its bytes, so that a reply can stream.

use dipper_checkpoint::Config;
use serde_json::Value;
use tokenizers::AddedToken;

#[derive(Default)]
pub(super) struct Decoder {
    /// Applied to each token, in order.
    replacements: Vec<(String, String)>,
    /// Each character of a token stands for one byte.
    byte_level: bool,
    /// A token such as `<0x0A>` stands for that byte.
    byte_fallback: bool,
    /// Whether the tokens have been joined, after which a step sees the whole text.
    joined: bool,
    /// One space is taken from the start of the whole text.
    pub(super) strips_space: bool,
}

impl Decoder {
    pub(super) fn read(file: &Config) -> Result<Self, String> {
        let mut decoder = Self::default();
        decoder.add(&file.json()["decoder"])?;
        Ok(decoder)
    }

    fn add(&mut self, step: &Value) -> Result<(), String> {
        let name = step["type"].as_str().unwrap_or("null");
        let untouched = !self.joined && !self.byte_fallback;
        let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        match (name, text(&step["pattern"]["String"]).or_else(|| text(&step["replacement"]))) {
            ("Sequence", _) => {
                return step["decoders"].as_array().into_iter().flatten().try_for_each(|step| self.add(step));
            }
            ("ByteLevel", _) if untouched => (self.byte_level, self.joined) = (true, true),
            ("ByteFallback", _) if untouched => self.byte_fallback = true,
            ("Fuse", _) => self.joined = true,
            ("Replace", Some(from)) if untouched => {
                self.replacements.push((from, text(&step["content"]).unwrap_or_default()))
            }
            ("Metaspace", Some(from)) if untouched => {
                self.replacements.push((from, " ".into()));
                self.strips_space = step["prepend_scheme"] != "never" && step["add_prefix_space"] != false;
            }
            ("Strip", _) if self.joined && step["content"] == " " && step["start"] == 1 && step["stop"] == 0 => {
                self.strips_space = true;
            }
            _ => {
                return Err(format!(
                    "its decoder `{name}` is not supported in this form; ByteLevel, Metaspace and SentencePiece's \
                     sequence of Replace, ByteFallback, Fuse and Strip are"
                ));
            }
        }
        Ok(())
    }

    pub(super) fn bytes(&self, token: String) -> Vec<u8> {
        let token = self.replace(token);
        let bytes = if self.byte_level {
            token.chars().map(byte_of).collect()
        } else if self.byte_fallback {
            let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|hex| hex.len() == 2);
            digits.and_then(|hex| u8::from_str_radix(hex, 16).ok()).map(|byte| vec![byte])
        } else {
            None
        };
        bytes.unwrap_or_else(|| token.into_bytes())
    }

    /// An added token is matched in the text as it is spelled, so it is not in the byte-level alphabet.
    pub(super) fn added_bytes(&self, token: &AddedToken) -> Vec<u8> {
        let spelling = token.content.clone();
        if token.special || self.byte_level { spelling.into_bytes() } else { self.bytes(spelling) }
    }

    fn replace(&self, token: String) -> String {
        self.replacements.iter().fold(token, |token, (from, to)| token.replace(from, to))
    }
}

/// GPT-2's alphabet: a printable Latin-1 character is its own byte, and the other bytes follow in order from U+0100.
fn byte_of(character: char) -> Option<u8> {
    match character as u32 {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
