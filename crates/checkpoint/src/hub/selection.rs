//! Which of a repository's files a job needs.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use crate::{Result, index};

const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// The files to fetch, as paths from the top of a repository. The default selects nothing.
#[derive(Clone, Default)]
pub struct Selection {
    required: Vec<String>,
    optional: Vec<String>,
    checkpoints: Vec<Weights>,
    /// Older clients do not record which files a repository has. What they fetched counts as complete only if it has
    /// a file from each of these groups.
    expected: &'static [&'static [&'static str]],
}

#[derive(Clone)]
struct Weights {
    stem: String,
    needed: Arc<dyn Fn(&str) -> bool + Send + Sync>,
}

impl Weights {
    fn index(&self) -> String {
        format!("{}{INDEX_SUFFIX}", self.stem)
    }
}

impl Selection {
    /// A text model with its tokenizer.
    pub fn text() -> Self {
        let expected: &[&[&str]] = &[&["tokenizer_config.json"], &["tokenizer.json", "tiktoken.model"]];
        Self { expected, ..Self::config() }.checkpoint("model").optional([
            "generation_config.json",
            "preprocessor_config.json",
            "tokenizer_config.json",
            "special_tokens_map.json",
            "tokenizer.json",
            "tiktoken.model",
            "chat_template.jinja",
            "chat_template.json",
        ])
    }

    /// Only `config.json`.
    pub fn config() -> Self {
        Self::default().required(["config.json"])
    }

    /// Adds files without which the repository is refused.
    pub fn required(mut self, files: impl IntoIterator<Item: Into<String>>) -> Self {
        self.required.extend(files.into_iter().map(Into::into));
        self
    }

    /// Adds files that are fetched if the repository has them.
    pub fn optional(mut self, files: impl IntoIterator<Item: Into<String>>) -> Self {
        self.optional.extend(files.into_iter().map(Into::into));
        self
    }

    /// Adds `STEM.safetensors.index.json` with its shards, or else `STEM.safetensors`. The stem may start with a
    /// folder, as in `text_encoder/model`.
    pub fn checkpoint(self, stem: impl Into<String>) -> Self {
        self.checkpoint_partly(stem, |_| true)
    }

    /// Like [`Self::checkpoint`], without the shards that hold no `needed` tensor. It is the counterpart of
    /// [`crate::Checkpoint::open_partly`].
    pub fn checkpoint_partly(
        mut self,
        stem: impl Into<String>,
        needed: impl Fn(&str) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.checkpoints.push(Weights { stem: stem.into(), needed: Arc::new(needed) });
        self
    }

    pub(super) fn has_weights(&self) -> bool {
        !self.checkpoints.is_empty()
    }

    /// Whether what an older client fetched can be taken for all that the repository has of this selection.
    pub(super) fn looks_complete(&self, is_there: impl Fn(&str) -> bool) -> bool {
        self.expected.iter().all(|group| group.iter().copied().any(&is_there))
    }

    /// Every file but the shards, given which files the repository `has`. It may lack some of those returned.
    pub(super) fn named_files(&self, has: impl Fn(&str) -> bool) -> Vec<String> {
        let weights = self.checkpoints.iter().map(|weights| {
            Some(weights.index()).filter(|index| has(index)).unwrap_or_else(|| format!("{}.safetensors", weights.stem))
        });
        self.required.iter().chain(self.optional.iter().filter(|file| has(file))).cloned().chain(weights).collect()
    }

    /// The needed shards of the checkpoints whose indexes are among `files`, which must already be in `snapshot`.
    pub(super) fn shards(&self, snapshot: &Path, files: &[String]) -> Result<Vec<String>> {
        let mut shards = BTreeSet::new();
        for weights in self.checkpoints.iter().filter(|weights| files.contains(&weights.index())) {
            let folder = &weights.stem[..weights.stem.rfind('/').map_or(0, |slash| slash + 1)];
            let names = index::read(&snapshot.join(weights.index()), &*weights.needed, |_, _| Ok(()))?;
            shards.extend(names.iter().map(|name| format!("{folder}{name}")));
        }
        Ok(shards.into_iter().collect())
    }
}

pub(super) fn is_index(file: &str) -> bool {
    file.ends_with(INDEX_SUFFIX)
}
