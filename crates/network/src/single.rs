//! Files that each hold one of H3's networks, as ComfyUI's do, and stand in for a folder's shards.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use dipper_checkpoint::Checkpoint;

use crate::{Layout, Result};

/// The networks whose weights are published apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Component {
    /// The diffusion transformer, with its refiner.
    Transformer,
    /// Qwen3-VL.
    TextEncoder,
    /// The pictures' autoencoder.
    VideoVae,
    /// The sound's.
    AudioVae,
}

impl Component {
    /// All four.
    pub const ALL: [Self; 4] = [Self::Transformer, Self::TextEncoder, Self::VideoVae, Self::AudioVae];

    /// Its name, as in the flag that takes its file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Transformer => "transformer",
            Self::TextEncoder => "text-encoder",
            Self::VideoVae => "video-vae",
            Self::AudioVae => "audio-vae",
        }
    }

    /// Tensors by which it is known, whatever prefix they have, with the layout that each belongs to.
    fn landmarks(self) -> &'static [(&'static str, Layout)] {
        match self {
            Self::Transformer => {
                &[("video_patch_proj.weight", Layout::Original), ("audio_proj_in.weight", Layout::Diffusers)]
            }
            Self::TextEncoder => &[("embed_tokens.weight", Layout::Original)],
            Self::VideoVae => {
                &[("decoder.x_embedder.weight", Layout::Original), ("decoder.proj_in.weight", Layout::Diffusers)]
            }
            Self::AudioVae => &[("dec_in_proj.weight", Layout::Original)],
        }
    }

    /// Its prefix and its layout in a file that holds it.
    fn find(self, file: &Checkpoint) -> Option<(String, Layout)> {
        self.landmarks().iter().find_map(|(name, layout)| Some((prefix_of(file, name)?, *layout)))
    }
}

/// The shortest prefix under which a file has a tensor.
fn prefix_of(file: &Checkpoint, name: &str) -> Option<String> {
    let prefixes = file.names().filter_map(|whole| whole.strip_suffix(name));
    prefixes
        .filter(|prefix| prefix.is_empty() || prefix.ends_with('.'))
        .min_by_key(|prefix| prefix.len())
        .map(Into::into)
}

/// The order of the rows of a fused QKV matrix. Neither names nor shapes tell the two apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QkvRows {
    /// `[query, key, value][head][channel]`, as in ComfyUI.
    Stacked,
    /// `[head][query, key, value][channel]`, as in MiniMax's shards.
    Interleaved,
}

impl QkvRows {
    /// The name that flags take.
    pub fn name(self) -> &'static str {
        if self == Self::Stacked { "stacked" } else { "interleaved" }
    }
}

/// The file of each component that has one.
pub type SingleFiles = BTreeMap<Component, SingleFile>;

/// One component's file.
#[derive(Clone, Debug)]
pub struct SingleFile {
    /// Where it is.
    pub path: PathBuf,
    /// Whose names its tensors have.
    pub layout: Layout,
    /// For a transformer with the original names. Every published file is stacked.
    pub qkv_rows: QkvRows,
    /// How names begin in the file, and in a folder.
    prefixes: Vec<[String; 2]>,
}

impl SingleFile {
    /// Checks that a file holds `component`, in formats that Dipper reads.
    pub fn open(path: &Path, component: Component) -> Result<Self> {
        let file = Checkpoint::open_file(path)?;
        let Some((prefix, layout)) = component.find(&file) else {
            let remedy = match Component::ALL.into_iter().find(|other| other.find(&file).is_some()) {
                Some(other) => format!("give it to --{}", other.name()),
                None if file.names().any(|name| name.contains("lora")) => "give it to --lora".into(),
                None => "name a file that holds all of it, and not one shard".into(),
            };
            let (name, landmark) = (component.name(), component.landmarks()[0].0);
            return Err(file.refuse(format!("is not H3's {name}, since it has no `{landmark}`; {remedy}")).into());
        };
        let prefixes = match component {
            Component::TextEncoder => {
                // The tower's prefix comes first, since the language model's may be its start.
                let tower = prefix_of(&file, "patch_embed.proj.weight").map(|from| [from, "model.visual.".into()]);
                tower.into_iter().chain([[prefix, "model.language_model.".into()]]).collect()
            }
            _ => vec![[prefix, String::new()]],
        };
        file.renamed(&prefixes).check_encodings()?;
        Ok(Self { path: path.to_owned(), layout, qkv_rows: QkvRows::Stacked, prefixes })
    }

    /// Its tensors, under the names that they have in a folder.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        Ok(Checkpoint::open_file(&self.path)?.renamed(&self.prefixes))
    }
}
