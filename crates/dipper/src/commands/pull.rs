//! `dipper pull`: downloads a model.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use dipper_checkpoint::hub;

use crate::console::print;
use crate::settings::{DEFAULT_MODEL, Settings};

#[derive(Args, Debug)]
#[command(after_help = "Example:\n  dipper pull moonshotai/Kimi-K3 --to /mnt/first/k3 --to /mnt/second/k3")]
pub struct Arguments {
    /// A name on Hugging Face, as owner/name or owner/name@revision
    #[arg(default_value = DEFAULT_MODEL)]
    model: String,
    /// Put the shards in this folder, and link them from the usual cache. Repeat it to spread them over drives
    #[arg(long, value_name = "DIR")]
    to: Vec<PathBuf>,
}

pub fn run(Arguments { model, to }: &Arguments, settings: &Settings) -> Result<()> {
    let folder = if to.is_empty() { hub::pull(model)? } else { hub::pull_to(model, to)? };
    let folder = folder.display().to_string();
    Ok(if settings.json { print(serde_json::json!({ "folder": folder })) } else { print(folder) }?)
}
