//! H3's prompt encoder: Qwen3-VL (<https://arxiv.org/abs/2511.21631>), stopped part of the way through its layers.
//!
//! The [`Encoder`] lays a prompt and its attachments out as a [`Presentation`]. The [`Vision`] tower turns its pictures
//! into [`Sights`], and the [`Language`] model turns both into the embedding that conditions the diffusion transformer.
//! The reference is `Qwen3VLModel` in transformers, as the text encoder steps of diffusers drive it.
//!
//! This crate is internal to Dipper and promises no stable interface.

mod config;
mod language;
mod pictures;
mod presentation;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vision;

use dipper_network::{Component, Folder, Part, Result, UnitBuilder};
use dipper_stream::{Rounding, Unit};

pub use language::Language;
pub use pictures::Pair;
pub use presentation::{Attachment, LONGEST_PROMPT, Presentation};
pub use tokenizer::Tokenizer;
pub use vision::{Sights, Vision};

/// H3 takes the residual stream after this many layers, with no final norm. No config says so.
pub const LAYERS: usize = 50;

/// The files of a [`Folder`] that are read, besides the weights.
pub const FILES: [&str; 6] =
    [config::MODEL, config::PICTURES, config::VIDEOS, tokenizer::VOCABULARY, tokenizer::MERGES, tokenizer::SETTINGS];

/// Whether a tensor in `text_encoder/` is ever read.
pub fn is_needed(tensor_name: &str) -> bool {
    let Some(name) = tensor_name.strip_prefix(language::PREFIX) else { return !tensor_name.starts_with("lm_head.") };
    let layer = name.strip_prefix("layers.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
    layer.map_or(!name.starts_with("norm."), |layer| layer < LAYERS)
}

/// The two networks, and the rules by which a request is put to them.
#[derive(Debug)]
pub struct Encoder {
    /// The vision tower.
    pub vision: Vision,
    /// The language model.
    pub language: Language,
    markers: presentation::Markers,
    pictures: pictures::Processor,
    videos: pictures::Processor,
}

impl Encoder {
    /// Reads the configs, for an embedding that is taken after `layers` layers.
    pub fn new(folder: &Folder, layers: usize) -> Result<Self> {
        let model = config::model(folder)?;
        let text = config::text(&model.section("text_config")?, layers)?;
        let tower = config::tower(&model.section("vision_config")?, text.shape.width)?;
        Ok(Self {
            markers: config::markers(&model, text.vocabulary)?,
            pictures: config::processor(&folder.config(config::PICTURES)?, &tower)?,
            videos: config::processor(&folder.config(config::VIDEOS)?, &tower)?,
            language: Language::new(text, layers, tower.deepstack.len()),
            vision: Vision::new(tower),
        })
    }

    /// A tokenizer with a token for each byte, for plans and benchmarks that have no vocabulary.
    pub fn byte_tokenizer(&self) -> Tokenizer {
        Tokenizer::of_bytes(self.markers.spelled().map(|(spelling, id)| (spelling.to_owned(), id)).into())
    }
}

/// The weights are used once for a prompt, so quantising them would cost more than it saves.
fn unit(prefix: String) -> UnitBuilder {
    UnitBuilder::new(prefix, dipper_checkpoint::Dtype::BF16, Rounding::ToSixteenBits)
}

fn part(units: Vec<Unit>) -> Part {
    Part { component: Component::TextEncoder, folder: "text_encoder", stem: "model", units }
}
