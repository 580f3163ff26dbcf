//! A model as its config describes it, before any weight is read.

use dipper_stream::plan::Activations;
use dipper_stream::{Held, StackId, Unit, VectorId};

use crate::model::ScratchShape;
use crate::parts::{Attention, FeedForward, Lookahead, Mix, Mla, Rotary, Selection};
use crate::{Error, Result};

/// The parts of a decoder, and the weights that they ask for.
#[derive(Debug)]
pub struct Architecture {
    /// The family's name, for people.
    pub family: &'static str,
    /// The number of token ids.
    pub vocabulary: usize,
    /// The most positions that the model was made for.
    pub longest_context: usize,
    /// The weights: a unit for each layer, then the head's, then the embedding's unless it is the head's matrix.
    pub units: Vec<Unit>,
    /// How the names of tensors start that are published with the model, but that decoding does not use.
    pub spare_prefixes: Vec<String>,
    /// The width of the running sum.
    pub hidden: usize,
    pub(crate) epsilon: f32,
    pub(crate) embedding: Embedding,
    pub(crate) rotary: Option<Rotary>,
    pub(crate) residual: Residual,
    pub(crate) layers: Vec<Layer>,
    pub(crate) head: Head,
}

/// The values that a sequence keeps in all layers together.
#[derive(Clone, Copy, Debug)]
pub struct StateSize {
    /// Those of the recurrent state, which cannot be wound back.
    pub fixed: usize,
    /// Those of the caches, for each position.
    pub position: usize,
}

#[derive(Debug)]
pub(crate) struct Embedding {
    pub unit: usize,
    pub table: StackId,
    pub scale: f32,
}

/// How results join the running sum.
#[derive(Debug)]
pub(crate) struct Residual {
    /// The factor of each result.
    pub scale: f32,
    /// With attention residuals, the layers after which the sum is saved and starts again.
    pub block: Option<usize>,
}

/// How a block's input is made from the running sum.
#[derive(Debug)]
pub(crate) struct Inlet {
    pub mix: Option<Mix>,
    pub norm: VectorId,
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub attention_inlet: Inlet,
    pub attention: Attention,
    pub feed_forward_inlet: Inlet,
    pub feed_forward: FeedForward,
}

#[derive(Debug)]
pub(crate) struct Head {
    pub inlet: Inlet,
    pub matrix: StackId,
    /// The factor of the logits.
    pub scale: f32,
}

impl Architecture {
    /// The number of layers.
    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    /// What a step needs besides weights and state.
    pub fn activations(&self) -> Activations {
        ScratchShape::of(self).activations()
    }

    /// What a sequence keeps.
    pub fn state_size(&self) -> StateSize {
        let shapes = || self.units.iter().map(|unit| &unit.state);
        StateSize {
            fixed: shapes().flat_map(|shape| &shape.fixed).map(|[rows, width]| rows * width).sum(),
            position: shapes().flat_map(|shape| &shape.caches).sum(),
        }
    }

    /// Refuses ids outside the vocabulary.
    pub fn check_ids(&self, ids: &[u32]) -> Result<()> {
        match ids.iter().find(|id| **id as usize >= self.vocabulary) {
            Some(&id) => Err(Error::UnknownToken { id, vocabulary: self.vocabulary }),
            None => Ok(()),
        }
    }

    /// The multiply-adds that a token costs in a unit's trunk, and in its chosen experts.
    pub fn multiply_adds(&self, unit: usize) -> [u64; 2] {
        let size = |stack: &dipper_stream::StackSpec| (stack.rows() * stack.columns()) as u64;
        let trunk: u64 = self.units[unit].stacks.iter().map(|stack| size(stack) * stack.count as u64).sum();
        let chosen =
            self.layers.get(unit).and_then(|layer| layer.feed_forward.router()).map_or(0, |router| router.chosen);
        [trunk, self.units[unit].experts.iter().flatten().map(size).sum::<u64>() * chosen as u64]
    }

    /// The router of a layer with these weights, to be applied early.
    pub(crate) fn lookahead<'a>(&'a self, unit: usize, weights: &'a Held) -> Option<Lookahead<'a>> {
        let Layer { feed_forward, feed_forward_inlet, .. } = &self.layers[unit];
        Some(Lookahead {
            unit,
            router: feed_forward.router()?,
            norm: feed_forward_inlet.norm,
            epsilon: self.epsilon,
            weights,
        })
    }

    /// The positions that `layers` layers leave selected for each row, if a later one will share them, and else 0.
    pub(crate) fn selected_after(&self, layers: usize) -> usize {
        let next = self.layers[layers..].iter().find_map(|layer| match layer.attention {
            Attention::Mla(Mla { selection: Selection::Own(_), .. }) => Some(0),
            Attention::Mla(Mla { selection: Selection::Shared { chosen }, .. }) => Some(chosen),
            _ => None,
        });
        next.unwrap_or(0)
    }

    /// The sums that have been saved once `layers` layers have started.
    pub(crate) fn saved_after(&self, layers: usize) -> usize {
        self.residual.block.map_or(0, |block| layers.div_ceil(block))
    }
}
