//! Which of a repository's files a job needs.

use std::path::Path;

use crate::{Result, index};

/// The files to fetch, as paths from the top of a repository.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    /// Files without which the repository is refused.
    pub required: &'static [&'static str],
    /// Files that are fetched if the repository has them.
    pub optional: &'static [&'static str],
    /// Checkpoints, by stem: `STEM.safetensors.index.json` with its shards, or else `STEM.safetensors`.
    pub checkpoints: &'static [&'static str],
    /// Older clients do not record which files a repository has. What they fetched counts as complete only if it has
    /// a file from each of these groups.
    pub expected: &'static [&'static [&'static str]],
}

impl Selection {
    /// A text model with its tokenizer.
    pub const TEXT: Self = Self {
        required: &["config.json"],
        optional: &[
            "generation_config.json",
            "preprocessor_config.json",
            "tokenizer_config.json",
            "special_tokens_map.json",
            "tokenizer.json",
            "tiktoken.model",
            "chat_template.jinja",
            "chat_template.json",
        ],
        checkpoints: &["model"],
        expected: &[&["tokenizer_config.json"], &["tokenizer.json", "tiktoken.model"]],
    };

    /// Only `config.json`.
    pub const CONFIG: Self = Self { required: &["config.json"], optional: &[], checkpoints: &[], expected: &[] };

    /// Every file but the shards, given which files the repository `has`. It may lack some of those returned.
    pub(super) fn named_files(&self, has: impl Fn(&str) -> bool) -> Vec<String> {
        let weights = self.checkpoints.iter().map(|stem| {
            let index = format!("{stem}{INDEX_SUFFIX}");
            if has(&index) { index } else { format!("{stem}.safetensors") }
        });
        let others = self.required.iter().chain(self.optional.iter().filter(|file| has(file)));
        others.map(|&file| file.to_owned()).chain(weights).collect()
    }
}

const INDEX_SUFFIX: &str = ".safetensors.index.json";

pub(super) fn is_index(file: &str) -> bool {
    file.ends_with(INDEX_SUFFIX)
}

/// The shards named by the indexes among `files`, which must already be in `snapshot`.
pub(super) fn shards(snapshot: &Path, files: &[String]) -> Result<Vec<String>> {
    let mut shards = Vec::new();
    for file in files.iter().filter(|file| is_index(file)) {
        let folder = &file[..file.rfind('/').map_or(0, |slash| slash + 1)];
        let names = index::read(&snapshot.join(file), |_, _| Ok(()))?;
        shards.extend(names.iter().map(|name| format!("{folder}{name}")));
    }
    Ok(shards)
}
