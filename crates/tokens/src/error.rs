//! What can go wrong between text and ids.

use std::path::{Path, PathBuf};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure whose message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be read, or a config holds a bad value.
    #[error(transparent)]
    Read(#[from] dipper_checkpoint::Error),
    /// A tokenizer or chat template is missing, damaged or unsupported.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong and what to do about it.
        problem: String,
    },
    /// The conversation cannot be put into the model's chat format.
    #[error("{0}")]
    Conversation(String),
    /// The caller gave a setting a value outside its range.
    #[error("{name} is {value}, but must be {allowed}")]
    Setting {
        /// The setting.
        name: &'static str,
        /// What it was given.
        value: String,
        /// What it accepts.
        allowed: &'static str,
    },
    /// No token can be chosen from the model's output.
    #[error("cannot choose a token: {0}; the weights may be damaged, or the computation overflowed")]
    Logits(String),
    /// A reply could not be kept to its schema.
    #[error("the reply cannot be kept to its schema: {0}; simplify the schema")]
    Guide(String),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.to_owned(), problem: problem.into() }
    }
}
