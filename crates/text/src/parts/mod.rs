//! The parts that a decoder is put together from. Each holds its dimensions and the places of its weights.
//!
//! Shape letters: `T` rows of a step, `D` the hidden width, `H` heads, `d` a head's width, `k` experts chosen for a row.

mod gqa;
mod indexer;
mod kda;
mod mla;
mod mlp;
mod moe;
mod pass;
mod rotary;

use dipper_ops::Tensor;
use dipper_stream::{StateShape, VectorId};
pub(crate) use gqa::{Gqa, QueryKeyNorms};
pub(crate) use indexer::{Indexer, Selection};
pub(crate) use kda::Kda;
pub(crate) use mla::{Mla, Query};
pub(crate) use mlp::Mlp;
pub(crate) use moe::{Latent, Lookahead, Moe, Router, Supply};
pub(crate) use pass::{Dense, Pass, Projection, Span, State, append};
pub(crate) use rotary::{Rotary, Rotation};

use crate::Result;

/// The weights with which a block scores the saved sums and the running one, under attention residuals.
#[derive(Debug)]
pub(crate) struct Mix {
    pub norm: VectorId,
    pub projection: VectorId,
}

/// The part of a layer that mixes positions.
#[derive(Debug)]
pub(crate) enum Attention {
    Gqa(Gqa),
    Mla(Mla),
    Kda(Kda),
}

impl Attention {
    /// What a sequence keeps.
    pub fn state(&self) -> StateShape {
        match self {
            Self::Gqa(part) => part.state(),
            Self::Mla(part) => part.state(),
            Self::Kda(part) => part.state(),
        }
    }

    /// The widths of the work tensors that it takes.
    pub fn work(&self) -> Vec<usize> {
        match self {
            Self::Gqa(part) => part.work().to_vec(),
            Self::Mla(part) => part.work().to_vec(),
            Self::Kda(part) => part.work().to_vec(),
        }
    }

    /// If it is sparse, the shape of the entries that a row attends to.
    pub fn selected_entries(&self) -> Option<[usize; 2]> {
        let Self::Mla(part) = self else { return None };
        Some([part.selection.chosen()?, part.rank + part.shared_width])
    }

    /// `input` and `output` are `[T, D]`.
    pub fn forward(&self, pass: &mut Pass, spans: &[Span], input: Tensor, output: Tensor) -> Result<()> {
        match self {
            Self::Gqa(part) => part.forward(pass, spans, input, output),
            Self::Mla(part) => part.forward(pass, spans, input, output),
            Self::Kda(part) => part.forward(pass, spans, input, output),
        }
    }
}

/// The part of a layer that treats each position alone.
#[derive(Debug)]
pub(crate) enum FeedForward {
    Dense(Mlp),
    Moe(Moe),
}

impl FeedForward {
    /// The widths of the work tensors that it takes.
    pub fn work(&self) -> Vec<usize> {
        match self {
            Self::Dense(part) => vec![part.inner; 2],
            Self::Moe(part) => part.work().to_vec(),
        }
    }

    pub fn router(&self) -> Option<&Router> {
        match self {
            Self::Dense(_) => None,
            Self::Moe(part) => Some(&part.router),
        }
    }
}
