//! What can go wrong on the way to a clip.

use std::path::{Path, PathBuf};

/// A failure whose message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A network cannot be read or run.
    #[error(transparent)]
    Network(#[from] dipper_network::Error),
    /// A picture, a sound or a clip cannot be read or written.
    #[error(transparent)]
    Media(#[from] dipper_media::Error),
    /// A phase cannot be planned.
    #[error("{phase}: {cause}")]
    Plan {
        /// The phase's name.
        phase: &'static str,
        /// Why.
        cause: dipper_stream::Error,
    },
    /// The model cannot do what was asked.
    #[error("{0}")]
    Request(String),
    /// A file or folder is not what it should be.
    #[error("{}: {problem}", path.display())]
    File {
        /// Which.
        path: PathBuf,
        /// The cause and the remedy.
        problem: String,
    },
    /// A result holds an infinity or a NaN.
    #[error(
        "a number that is not finite came out of {0}; check the model's files, and the device with `dipper verify`"
    )]
    NotFinite(String),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl ToString) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }

    /// Whether the run ended because it was asked to.
    pub fn is_interruption(&self) -> bool {
        matches!(self, Self::Network(dipper_network::Error::Interrupted))
    }
}

impl From<dipper_checkpoint::Error> for Error {
    fn from(error: dipper_checkpoint::Error) -> Self {
        Self::Network(error.into())
    }
}

impl From<dipper_stream::Error> for Error {
    fn from(error: dipper_stream::Error) -> Self {
        Self::Network(error.into())
    }
}

impl From<dipper_ops::Error> for Error {
    fn from(error: dipper_ops::Error) -> Self {
        Self::Network(error.into())
    }
}

/// The result of anything in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Fails, naming `origin`, unless every value is a finite number.
pub(crate) fn check_finite(values: &[f32], origin: impl ToString) -> Result<()> {
    if values.iter().all(|value| value.is_finite()) { Ok(()) } else { Err(Error::NotFinite(origin.to_string())) }
}
