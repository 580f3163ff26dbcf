//! What can go wrong while a network is read or run.

/// A failure whose message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A model's file is missing or damaged, or its config is not supported.
    #[error(transparent)]
    Checkpoint(#[from] dipper_checkpoint::Error),
    /// The weights cannot be planned, loaded or streamed.
    #[error(transparent)]
    Stream(#[from] dipper_stream::Error),
    /// A device failed.
    #[error(transparent)]
    Backend(#[from] dipper_ops::Error),
    /// The model cannot take this input.
    #[error("{0}")]
    Input(String),
    /// The [`Watcher`](crate::Watcher) asked for a stop.
    #[error("interrupted")]
    Interrupted,
}

/// The result of anything in this crate.
pub type Result<T> = std::result::Result<T, Error>;
