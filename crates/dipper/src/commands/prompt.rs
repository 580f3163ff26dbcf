//! The three ways to give a prompt.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

#[derive(Args, Debug)]
#[group(id = "prompt_source", multiple = false)]
pub struct PromptSource {
    /// The prompt
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// A text file with the prompt
    #[arg(long, value_name = "FILE")]
    pub prompt_file: Option<PathBuf>,
    /// The prompt as token ids, which needs no tokenizer
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', value_parser = token_id, allow_hyphen_values = true)]
    pub ids: Vec<u32>,
}

fn token_id(text: &str) -> Result<u32, String> {
    text.trim().parse().map_err(|_| "expected token ids from 0 up, such as 1,2,3".into())
}

impl PromptSource {
    /// The prompt, if it was given as text. A file's lines end alike whichever system saved it.
    pub fn text(&self) -> Result<Option<String>> {
        match &self.prompt_file {
            Some(path) => Ok(Some(dipper_checkpoint::read_text(path)?.replace("\r\n", "\n"))),
            None => Ok(self.prompt.clone()),
        }
    }
}
