//! The three ways to give a prompt.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;

#[derive(Args, Debug)]
#[group(id = "prompt_text", multiple = false)]
pub struct PromptText {
    /// The prompt
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A text file with the prompt, or - for standard input
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
}

#[derive(Args, Debug)]
#[group(id = "prompt_source", args = ["prompt", "prompt_file", "ids"], multiple = false)]
pub struct PromptSource {
    #[command(flatten)]
    written: PromptText,
    /// The prompt as token ids, which needs no tokenizer
    #[arg(long, value_name = "1,2,3", value_parser = token_ids, allow_hyphen_values = true)]
    ids: Option<Box<[u32]>>,
}

/// Reads ids as people type them and as Python and NumPy print them: `1,2`, `1 2`, `[1, 2]` or `[[1 2]]`.
fn token_ids(text: &str) -> Result<Box<[u32]>, String> {
    const EXPECTED: &str = "expected token ids from 0 up, such as 1,2,3";
    let list = text.trim().trim_start_matches('[').trim_end_matches(']');
    let words = list.split(|letter: char| letter == ',' || letter.is_whitespace()).filter(|word| !word.is_empty());
    let ids = words.map(|word| word.parse().map_err(|_| format!("`{word}` is no id; {EXPECTED}")));
    let ids: Box<[u32]> = ids.collect::<Result<_, _>>()?;
    if ids.is_empty() { Err(EXPECTED.into()) } else { Ok(ids) }
}

impl PromptText {
    /// The file that holds it, if one does.
    pub fn file(&self) -> Option<&Path> {
        self.prompt_file.as_deref()
    }

    /// The prompt, if it was given as text, which must not be empty. A file's lines end alike whichever system saved it.
    pub fn text(&self) -> Result<Option<String>> {
        let Some(path) = &self.prompt_file else {
            ensure!(self.prompt.as_deref() != Some(""), "the prompt is empty; give some text after -p");
            return Ok(self.prompt.clone());
        };
        let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
        let text = dipper_checkpoint::read_text(path)?;
        ensure!(!text.is_empty(), "{}: is empty; it should hold the prompt", path.display());
        Ok(Some(text.replace("\r\n", "\n").replace('\r', "\n")))
    }
}

impl PromptSource {
    /// See [`PromptText::text`].
    pub fn text(&self) -> Result<Option<String>> {
        self.written.text()
    }

    /// The prompt, if it was given as ids.
    pub fn ids(&self) -> Option<&[u32]> {
        self.ids.as_deref()
    }
}
