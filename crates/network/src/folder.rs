//! Where a model's configs and weights come from.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use dipper_checkpoint::{Checkpoint, Config};
use dipper_stream::{Demand, Library, Source, Unit};

use crate::Result;

/// The two forms in which MiniMax publishes the same model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The folders at the top of the repository.
    Diffusers,
    /// Those in `FL2VA/` and in `Ref2VA/`.
    Original,
}

impl Layout {
    /// The name, or whatever else, that this layout uses.
    pub fn pick<T>(self, diffusers: T, original: T) -> T {
        match self {
            Self::Diffusers => diffusers,
            Self::Original => original,
        }
    }
}

/// The weights that one phase reads, all from one checkpoint.
#[derive(Clone, Debug)]
pub struct Part {
    /// The checkpoint's folder within the [`Folder`].
    pub folder: &'static str,
    /// How its files' names begin.
    pub stem: &'static str,
    /// The weights, in the order of their use.
    pub units: Vec<Unit>,
}

impl Part {
    /// Every tensor that it reads. Some occur more than once.
    pub fn demands(&self) -> impl Iterator<Item = Demand> {
        self.units.iter().flat_map(Unit::demands)
    }
}

/// The folder that holds `text_encoder/`, `audio_vae/` and the rest, or a description of one.
#[derive(Clone, Debug)]
pub struct Folder {
    /// Which names its configs and tensors have.
    pub layout: Layout,
    /// Where it is.
    pub path: PathBuf,
    /// Configs, by their paths in the folder, that stand in for its files.
    pub configs: BTreeMap<&'static str, Config>,
    /// Whether random numbers stand in for its weights.
    pub random: bool,
}

impl Folder {
    /// A folder on disk.
    pub fn new(path: impl AsRef<Path>, layout: Layout) -> Self {
        Self { layout, path: path.as_ref().to_owned(), configs: BTreeMap::new(), random: false }
    }

    /// Reads one of its configs, such as `vae/config.json`.
    pub fn config(&self, file: &str) -> Result<Config> {
        Ok(self.configs.get(file).cloned().map_or_else(|| Config::read(self.path.join(file)), Ok)?)
    }

    /// Opens a part's shards, and checks every name, type and shape. Shards that it does not read need not exist.
    pub fn library(&self, part: &Part) -> Result<Library> {
        let source = if self.random {
            Source::Random
        } else {
            let names: HashSet<String> = part.demands().map(|demand| demand.name).collect();
            let checkpoint =
                Checkpoint::open_partly(self.path.join(part.folder), part.stem, |name| names.contains(name))?;
            Source::Files(Box::new(checkpoint))
        };
        Ok(Library::open(source, part.units.clone())?)
    }
}
