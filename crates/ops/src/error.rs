//! What can go wrong on a back end.

/// A back end's failure.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The device cannot be opened.
    #[error("{0}")]
    Unavailable(String),
    /// An allocation was refused.
    #[error(
        "out of {memory} memory while asking for {bytes} bytes; close other programs, or set a lower {}",
        if *memory == "GPU" { "--gpu-memory" } else { "--memory" }
    )]
    OutOfMemory {
        /// "host" or "GPU".
        memory: &'static str,
        /// The size of the request.
        bytes: usize,
    },
    /// The device cannot run something of this size or kind.
    #[error("{0}; use --device cpu")]
    Unsupported(String),
    /// The device stopped working. Everything on it is lost.
    #[error("the GPU failed: {0}")]
    Failed(String),
    /// An operation's arguments do not fit together, which is a fault in Dipper.
    #[error("internal error, please report it: {0}")]
    Arguments(String),
}

/// The result of a back end's call.
pub type Result<T> = std::result::Result<T, Error>;
