//! The operations: their arguments, and the plain functions that define them.
//!
//! Shape letters: `T` rows of a step, `S` cached positions, `H` heads, `d` a head's width, `k` experts chosen for a row.
//!
//! A tensor that an operation writes lies in another buffer than each of its other tensors. Tensors that it only reads
//! may share one.

mod affine;
mod attention;
mod block;
mod convolution;
mod convolve;
mod delta_rule;
mod elementwise;
mod embed;
mod experts;
mod gated_add;
mod gated_linear;
mod group_norm;
mod head_linear;
mod heads;
mod indexer;
mod kda;
mod linear;
mod modulated_norm;
mod norm;
mod quantised;
mod quantised_attention;
mod residual_mix;
mod rotate;
mod route;
mod snake;
mod sparse_attention;

use std::ops::Range;

pub use affine::{AddBias, Affine, Projection};
pub use attention::Attention;
pub use block::{Branch, Expansion, FeedForward, Qkv, QuantisedScratch, SelfAttention};
pub use convolution::{Axis, Convolution, Unfold};
pub use convolve::Convolve;
pub use delta_rule::DeltaRule;
pub use elementwise::{Activate, Activation, Add, Clamp, Clear, Duplicate, Function, Gate, Glu};
pub use embed::Embed;
pub use experts::{Combine, Experts};
pub use gated_add::{GatedAdd, Gates};
pub use gated_linear::GatedLinear;
pub use group_norm::GroupNorm;
pub use head_linear::HeadLinear;
pub use heads::{HeadNorm, Heads};
pub use indexer::{IndexKeys, IndexScores, Select};
pub use kda::Kda;
pub use linear::{Epilogue, Linear};
pub use modulated_norm::{ModulatedNorm, Modulation, Normalisation};
pub use norm::Norm;
pub use quantised::{Quantise, QuantisedLinear};
pub use quantised_attention::QuantisedAttention;
pub use residual_mix::ResidualMix;
pub use rotate::Rotate;
pub use route::{Groups, Route, Scoring};
pub use snake::Snake;
pub use sparse_attention::{Gather, SparseAttention};

use crate::{Error, Result, Store};

/// What every operation defines.
trait Definition {
    /// Whether the arguments' shapes fit together.
    fn fits(&self) -> bool;

    /// Computes the operation plainly.
    fn reference(&self, store: &Store);

    /// The bytes of weights that a call must read.
    fn weight_bytes(&self) -> usize {
        0
    }
}

macro_rules! operations {
    ($($arguments:ident $name:literal,)*) => {
        /// One call to a back end.
        #[derive(Clone, Copy, Debug)]
        #[allow(clippy::large_enum_variant, reason = "an operation lives on the stack for one call")]
        pub enum Operation {
            $(#[doc = concat!("See [`", stringify!($arguments), "`].")] $arguments($arguments),)*
        }

        $(impl From<$arguments> for Operation {
            fn from(arguments: $arguments) -> Self {
                Self::$arguments(arguments)
            }
        })*

        impl Operation {
            /// The names that `--plain` takes and `--profile` prints.
            pub const NAMES: &[&str] = &[$($name),*];

            /// This operation's entry in [`NAMES`](Self::NAMES).
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$arguments(_) => $name,)*
                }
            }

            fn definition(&self) -> &dyn Definition {
                match self {
                    $(Self::$arguments(arguments) => arguments,)*
                }
            }
        }
    };
}

operations! {
    Activate "activate",
    Add "add",
    AddBias "add_bias",
    Affine "affine",
    Attention "attention",
    Clamp "clamp",
    Clear "clear",
    Combine "combine",
    Convolution "convolution",
    Convolve "convolve",
    DeltaRule "delta_rule",
    Duplicate "duplicate",
    Embed "embed",
    Experts "experts",
    FeedForward "feed_forward",
    Gate "gate",
    GatedAdd "gated_add",
    GatedLinear "gated_linear",
    Gather "gather",
    Glu "glu",
    GroupNorm "group_norm",
    HeadLinear "head_linear",
    Heads "heads",
    IndexKeys "index_keys",
    IndexScores "index_scores",
    Kda "kda",
    Linear "linear",
    ModulatedNorm "modulated_norm",
    Norm "norm",
    Quantise "quantise",
    QuantisedAttention "quantised_attention",
    QuantisedLinear "quantised_linear",
    ResidualMix "residual_mix",
    Rotate "rotate",
    Route "route",
    Select "select",
    SelfAttention "self_attention",
    Snake "snake",
    SparseAttention "sparse_attention",
    Unfold "unfold",
}

impl Operation {
    /// Refuses arguments whose shapes do not fit together. Kernels rely on this check, so every back end makes it.
    pub fn check(&self) -> Result<()> {
        if self.definition().fits() { Ok(()) } else { Err(Error::Arguments(format!("shapes do not fit in {self:?}"))) }
    }

    /// Computes the operation plainly.
    pub fn reference(&self, store: &Store) {
        self.definition().reference(store);
    }

    /// The bytes of weights that the call must read.
    pub fn weight_bytes(&self) -> usize {
        self.definition().weight_bytes()
    }

    /// The simpler operations that a fused one stands for.
    pub fn parts(&self) -> Option<Vec<Operation>> {
        match self {
            Self::Affine(fused) => Some(fused.parts().to_vec()),
            Self::Convolution(fused) => Some(fused.parts()),
            Self::FeedForward(fused) => Some(fused.parts()),
            Self::SelfAttention(fused) => Some(fused.parts()),
            Self::GatedLinear(fused) => Some(fused.parts().to_vec()),
            Self::IndexKeys(fused) => Some(fused.parts().collect()),
            Self::SparseAttention(fused) => Some(fused.parts().collect()),
            Self::Kda(fused) => Some(fused.parts().to_vec()),
            Self::QuantisedAttention(QuantisedAttention(attention)) => Some(vec![(*attention).into()]),
            _ => None,
        }
    }
}

/// Cuts `rows` rows into runs of at most `size`.
fn chunks(rows: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(size).map(move |start| start..rows.min(start + size))
}
