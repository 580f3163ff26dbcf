//! What can go wrong with a media file.

use std::path::PathBuf;

/// A result whose error is this crate's.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure, with the file that it concerns.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An input is missing, damaged, of an unknown kind or beyond a limit.
    #[error("cannot read {}: {reason}", path.display())]
    Read {
        /// The input.
        path: PathBuf,
        /// The cause and, where there is one, the remedy.
        reason: String,
    },
    /// An output could not be written.
    #[error("cannot write {}: {reason}", path.display())]
    Write {
        /// The output.
        path: PathBuf,
        /// The cause and, where there is one, the remedy.
        reason: String,
    },
}
