//! A conversation, and the file that it is saved in.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use dipper_server::data_uri;
use dipper_tokens::{Attachment, Message};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::images::question;

const FORMAT: &str = "dipper-chat";
/// Version 2 adds images. A chat without any is still saved as 1, which every Dipper reads.
const VERSION: u64 = 2;
/// Larger files are not read as text.
const MOST_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Speaker {
    System,
    User,
    Assistant,
}

/// A message.
#[derive(Clone, Debug)]
pub struct Turn {
    pub role: Speaker,
    /// A user's, which come before the text.
    pub images: Vec<Attachment>,
    pub content: String,
    pub reasoning_content: String,
}

/// A message in the file, in the shape of OpenAI's chat API.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Saved {
    role: Speaker,
    content: Said,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
}

#[derive(Deserialize, Serialize)]
#[serde(untagged, expecting = "content must be a string, or a list of parts of type image_url and text")]
enum Said {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Part {
    ImageUrl { image_url: Link },
    Text { text: String },
}

#[derive(Deserialize, Serialize)]
struct Link {
    url: String,
}

impl Saved {
    fn of(Turn { role, images, content, reasoning_content }: &Turn) -> Self {
        let parts =
            images.iter().map(|file| Part::ImageUrl { image_url: Link { url: data_uri::of_image(&file.bytes) } });
        let content = match images.is_empty() {
            true => Said::Text(content.clone()),
            false => Said::Parts(parts.chain([Part::Text { text: content.clone() }]).collect()),
        };
        Self { role: *role, content, reasoning_content: reasoning_content.clone() }
    }

    /// `name` is what errors call the message.
    fn turn(self, name: &str) -> Result<Turn> {
        let mut turn = Turn { reasoning_content: self.reasoning_content, ..Turn::new(self.role, String::new()) };
        let parts = match self.content {
            Said::Text(text) => vec![Part::Text { text }],
            Said::Parts(parts) => parts,
        };
        for part in parts {
            match part {
                Part::Text { text } => turn.content += &text,
                Part::ImageUrl { image_url } if turn.role == Speaker::User && turn.content.is_empty() => {
                    let name = format!("part {} of {name}", turn.images.len() + 1);
                    let bytes = data_uri::decode(&image_url.url).unwrap_or(Err("must be a data URI".into()));
                    let bytes = bytes.map_err(|problem| anyhow!("{name} {problem}"))?.into();
                    turn.images.push(Attachment { name, bytes });
                }
                Part::ImageUrl { .. } => bail!("{name} has an image, which may only come before a user's text"),
            }
        }
        Ok(turn)
    }
}

impl Turn {
    pub fn new(role: Speaker, content: String) -> Self {
        Self { role, images: Vec::new(), content, reasoning_content: String::new() }
    }

    pub fn message(&self) -> Message {
        let mut message = match self.role {
            Speaker::System => Message::system(&self.content),
            Speaker::User => question(&self.images, &self.content),
            Speaker::Assistant => Message::assistant(&self.content),
        };
        message.reasoning_content = Some(self.reasoning_content.clone()).filter(|text| !text.is_empty());
        message
    }
}

/// The file that a command names, where no shell has seen to quotes and `~`.
pub fn path_of(words: &str) -> PathBuf {
    let unquoted =
        ['"', '\''].iter().find_map(|quote| words.strip_prefix(*quote)?.strip_suffix(*quote)).unwrap_or(words);
    let in_home = unquoted.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| unquoted.into())
}

pub fn load(path: &Path) -> Result<Vec<Turn>> {
    let (text, name) = (dipper_checkpoint::read_text(path)?, path.display());
    let mut file: Value = serde_json::from_str(&text).with_context(|| format!("{name} is not a saved chat"))?;
    ensure!(file["format"] == FORMAT, "{name} is not a saved chat: it lacks \"format\": \"{FORMAT}\"");
    let version = &file["version"];
    let is_known = matches!(version.as_u64(), Some(1..=VERSION));
    ensure!(is_known, "{name} has version {version}, and this Dipper reads 1 to {VERSION}; use a newer one");
    let messages: Vec<Saved> =
        serde_json::from_value(file["messages"].take()).with_context(|| format!("{name} has a wrong message"))?;
    messages.into_iter().zip(1..).map(|(saved, number)| saved.turn(&format!("message {number} in {name}"))).collect()
}

/// Replaces only an earlier chat, and only once the new one is on disk.
pub fn save(turns: &[Turn], path: &Path) -> Result<()> {
    // A link stays a link.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    if let Ok(existing) = fs::metadata(&target) {
        let is_replaceable = existing.is_file() && (existing.len() == 0 || load(&target).is_ok());
        ensure!(is_replaceable, "{} exists and is not a saved chat; choose another name", path.display());
        ensure!(!existing.permissions().readonly(), "{} is read-only; choose another name", path.display());
    }
    let version = if turns.iter().all(|turn| turn.images.is_empty()) { 1 } else { VERSION };
    let messages: Vec<Saved> = turns.iter().map(Saved::of).collect();
    let text = format!("{:#}\n", json!({ "format": FORMAT, "version": version, "messages": messages }));
    ensure!(
        text.len() <= MOST_BYTES,
        "the chat is larger than the {} MiB that can be loaded; /undo some images",
        MOST_BYTES >> 20
    );
    let write = || -> io::Result<()> {
        let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::metadata(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        Ok(file.persist(&target).map(drop)?)
    };
    write().with_context(|| format!("cannot save to {}", path.display()))
}
