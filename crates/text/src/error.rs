//! What can go wrong while a language model loads or runs.

/// A failure whose message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The config is malformed or unsupported.
    #[error(transparent)]
    Config(#[from] dipper_checkpoint::Error),
    /// Weights could not be placed or read.
    #[error(transparent)]
    Weights(dipper_stream::Error),
    /// A device failed.
    #[error(transparent)]
    Backend(#[from] dipper_ops::Error),
    /// An image cannot be read.
    #[error("{0}")]
    Image(String),
    /// A token id is not in the vocabulary.
    #[error("token id {id} is outside the model's vocabulary, which runs from 0 to {}", vocabulary - 1)]
    UnknownToken {
        /// The id.
        id: u32,
        /// The number of tokens.
        vocabulary: usize,
    },
    /// A sequence would outgrow the context.
    #[error(
        "{tokens} tokens do not fit in the context of {context}; shorten the prompt, or raise --context as far as the model allows"
    )]
    BeyondContext {
        /// Its length.
        tokens: usize,
        /// The limit.
        context: usize,
    },
}

impl From<dipper_stream::Error> for Error {
    /// A device's failure keeps its kind, so that callers can go on with another device.
    fn from(error: dipper_stream::Error) -> Self {
        match error {
            dipper_stream::Error::Backend(error) => Self::Backend(error),
            other => Self::Weights(other),
        }
    }
}

impl From<dipper_sight::Error> for Error {
    fn from(error: dipper_sight::Error) -> Self {
        match error {
            dipper_sight::Error::Backend(error) => Self::Backend(error),
            dipper_sight::Error::Stream(error) => error.into(),
            other => Self::Image(other.to_string()),
        }
    }
}

/// The result of anything in this crate.
pub type Result<T> = std::result::Result<T, Error>;
