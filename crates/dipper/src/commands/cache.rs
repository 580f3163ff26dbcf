//! `dipper cache`: what Dipper keeps between runs.

use anyhow::{Result, ensure};
use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use dipper_stream::plan::Size;
use dipper_stream::stored::{self, Listing};

use crate::console::{note, print};
use crate::engine::cache_root;
use crate::settings::Settings;

#[derive(Subcommand, Debug)]
#[command(after_help = "Examples:\n  dipper cache list\n  dipper cache clear granite")]
pub enum Command {
    /// List what is kept for each model, and compiled kernels
    #[command(after_help = "Example:\n  dipper cache list")]
    List,
    /// Delete what is kept. Downloaded models stay, and the rest is made again when it is needed
    #[command(after_help = "Example:\n  dipper cache clear granite")]
    Clear {
        /// Only for models whose folder, as `list` shows it, has this text in it
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        model: Option<String>,
    },
}

impl Command {
    pub fn run(self, settings: &Settings) -> Result<()> {
        let root = cache_root();
        let mut listings = stored::list(&root);
        if let Self::Clear { model: Some(model) } = &self {
            // The hub's cache writes a name's slash as two hyphens.
            let plain = |text: &str| text.to_lowercase().replace("--", "/");
            listings.retain(|listing| plain(&source(listing)).contains(plain(model).trim_end_matches('/')));
            ensure!(!listings.is_empty(), "nothing is kept for `{model}`; `dipper cache list` shows what is");
        }
        if let Self::Clear { .. } = self {
            listings.iter().try_for_each(Listing::remove)?;
        }
        if settings.json {
            return Ok(print(serde_json::json!({ "entries": serde_json::to_value(&listings)? }))?);
        }
        for listing in &listings {
            let kinds: Vec<_> = listing.precisions.iter().map(|precision| precision.name()).collect();
            print(format_args!("{:>10}  {:<10} {}", Size(listing.bytes), kinds.join(","), source(listing)))?;
        }
        if listings.is_empty() {
            note(format_args!("nothing is kept in {}", root.display()));
            return Ok(());
        }
        let total = Size(listings.iter().map(|listing| listing.bytes).sum());
        note(format_args!("{total} {} {}", if let Self::List = self { "in" } else { "deleted from" }, root.display()));
        Ok(())
    }
}

fn source(listing: &Listing) -> String {
    let other = if listing.is_kernels() { "(compiled CUDA kernels)" } else { "(temporary files of a run)" };
    listing.source.as_ref().map_or(other.to_owned(), |source| source.display().to_string())
}
