//! The indexer of sparse attention (DeepSeek-V3.2, arXiv:2512.02556), which selects the positions that MLA attends to.

use dipper_stream::{StackId, VectorId};

use super::Rotation;

/// The positions that a layer attends to.
#[derive(Debug)]
pub(crate) enum Selection {
    All,
    Own(Indexer),
    /// Those that the latest layer with an indexer chose.
    Shared {
        chosen: usize,
    },
}

#[derive(Debug)]
pub(crate) struct Indexer {
    pub heads: usize,
    pub head_width: usize,
    /// The most positions that a row attends to.
    pub chosen: usize,
    /// That of the key's layer normalisation.
    pub epsilon: f32,
    /// How the leading channels of the queries and the key are turned.
    pub rotation: Option<Rotation>,
    /// From MLA's normalised compressed query.
    pub query: StackId,
    pub key: StackId,
    pub key_norm: VectorId,
    pub key_bias: VectorId,
    pub head_weights: StackId,
}
