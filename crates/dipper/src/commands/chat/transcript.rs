//! A conversation, and the file that it is saved in.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dipper_tokens::Message;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const FORMAT: &str = "dipper-chat";
const VERSION: u64 = 1;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Speaker {
    System,
    User,
    Assistant,
}

/// A message, in the shape of OpenAI's chat API.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Turn {
    pub role: Speaker,
    pub content: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reasoning_content: String,
}

impl Turn {
    pub fn new(role: Speaker, content: String) -> Self {
        Self { role, content, reasoning_content: String::new() }
    }

    pub fn message(&self) -> Message {
        let mut message = match self.role {
            Speaker::System => Message::system(&self.content),
            Speaker::User => Message::user(&self.content),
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
    ensure!(*version == VERSION, "{name} has version {version}, and this Dipper reads {VERSION}; use a newer one");
    serde_json::from_value(file["messages"].take()).with_context(|| format!("{name} has a wrong message"))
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
    let write = || -> io::Result<()> {
        let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::metadata(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        let text = format!("{:#}\n", json!({ "format": FORMAT, "version": VERSION, "messages": turns }));
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        Ok(file.persist(&target).map(drop)?)
    };
    write().with_context(|| format!("cannot save to {}", path.display()))
}
