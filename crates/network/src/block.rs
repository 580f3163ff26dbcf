//! The pre-norm transformer block of the vision tower, the language model, the diffusion transformer and the video
//! decoder. They differ only in sizes and in which of its options they use.
//!
//! Shape letters: `T` rows of the sequence, `C` rows of a chunk, `d` a head's width.

use dipper_ops::Tensor;
use dipper_ops::operations::{
    Branch, Expansion, FeedForward, Function, Gates, HeadNorm, Modulation, Qkv, QuantisedScratch, SelfAttention,
};
use dipper_stream::{Held, VectorId};

use crate::{Dense, Norm, Result, Stage};

/// Products reach their full speed well below this many rows, and longer chunks would only take memory.
const LONGEST_CHUNK: usize = 4096;
/// A multiple of every kernel's tile.
const CHUNK_STEP: usize = 256;

/// The sizes of a block.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The channels of the residual stream.
    pub width: usize,
    /// The query heads.
    pub heads: usize,
    /// The key and value heads.
    pub key_heads: usize,
    /// `d`
    pub head_width: usize,
    /// The channels inside the feed-forward half.
    pub inner_width: usize,
    /// Whether a row sees only the rows up to itself.
    pub causal: bool,
}

impl Shape {
    /// The buffers of a [`Scratch`] for up to `rows` rows. The feed-forward half reuses the second and the third.
    pub fn scratch(&self, rows: usize) -> [[usize; 2]; 5] {
        let (chunk, [queries, keys]) = (rows.min(LONGEST_CHUNK), self.attention_widths());
        let expanded = chunk * self.inner_width;
        let sizes = [
            chunk * self.width,
            expanded.max(chunk * (queries + 2 * keys)),
            expanded.max(rows * queries),
            rows * keys,
            rows * keys,
        ];
        sizes.map(|size| [1, size])
    }

    /// The two more buffers of [`Scratch::for_eight_bits`].
    pub fn quantised_scratch(&self, rows: usize) -> [[usize; 2]; 2] {
        let widest = self.width.max(self.inner_width).max(self.attention_widths()[0]);
        QuantisedScratch::shapes(rows.min(LONGEST_CHUNK), widest)
    }

    /// The channels of all queries, and of all keys.
    pub fn attention_widths(&self) -> [usize; 2] {
        [self.heads, self.key_heads].map(|heads| heads * self.head_width)
    }

    /// The multiply-adds of some of a gated block's layers on `rows` rows.
    pub fn work_of(&self, layers: Layers, rows: usize) -> u64 {
        let [queries, keys] = self.attention_widths();
        let outputs = match layers {
            Layers::Qkv => queries + 2 * keys,
            Layers::Out => queries,
            Layers::Mlp => 3 * self.inner_width,
        };
        rows as u64 * (self.width * outputs) as u64
    }

    /// The multiply-adds of a gated block on `rows` rows.
    pub fn work(&self, rows: usize) -> u64 {
        let seen = if self.causal { rows.div_ceil(2) } else { rows };
        let products: u64 = Layers::ALL.into_iter().map(|layers| self.work_of(layers, rows)).sum();
        products + rows as u64 * (2 * seen * self.attention_widths()[0]) as u64
    }
}

/// The buffers that all blocks of a network work in.
#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    shape: Shape,
    /// As [`Shape::scratch`] lists them. Between blocks they are free for other uses.
    pub buffers: [Tensor; 5],
    quantised: Option<QuantisedScratch>,
}

impl Scratch {
    /// Allocates room for sequences of up to `rows` rows.
    pub fn new(stage: &mut Stage, shape: Shape, rows: usize) -> Result<Self> {
        let [narrow, wide, queries, keys, values] = shape.scratch(rows).map(|size| stage.allocate(size));
        Ok(Self { shape, buffers: [narrow?, wide?, queries?, keys?, values?], quantised: None })
    }

    /// The same for blocks whose weights may be in 8 bits.
    pub fn for_eight_bits(stage: &mut Stage, shape: Shape, rows: usize) -> Result<Self> {
        let [codes, scales] = shape.quantised_scratch(rows).map(|size| stage.allocate(size));
        Ok(Self {
            quantised: Some(QuantisedScratch { codes: codes?, scales: scales? }),
            ..Self::new(stage, shape, rows)?
        })
    }
}

/// The rows that pass through a block.
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    /// `[T, width]`, updated.
    pub hidden: Tensor,
    /// `[T, 2n]`: see [`rotary`](crate::rotary).
    pub angles: Option<Tensor>,
    /// The timestep's hold on this block.
    pub steering: Option<Steering>,
}

/// Adaptive layer norm's vectors for one block.
#[derive(Clone, Copy, Debug)]
pub struct Steering {
    /// `[T, 1]` of `u32`: each row's entry.
    pub choices: Tensor,
    /// `[2 halves, (shift, scale, gate), entries, width]`
    pub table: Tensor,
}

/// The layers that make queries, keys and values.
#[derive(Clone, Copy, Debug)]
pub enum QkvLayers {
    /// One for each.
    Apart([Dense; 3]),
    /// One whose outputs are ordered `[head][query, key, value][d]`.
    Interleaved(Dense),
}

/// The layers that open the feed-forward half.
#[derive(Clone, Copy, Debug)]
pub enum ExpansionLayers {
    /// `silu(gate) ⊙ up`
    Gated {
        /// The layer that passes through SiLU.
        gate: Dense,
        /// The other one.
        up: Dense,
    },
    /// One layer and its activation.
    Plain(Dense, Function),
}

/// The RMS norms of each query head and key head.
#[derive(Clone, Copy, Debug)]
pub struct HeadNorms {
    /// Their gains, if they have any.
    pub gains: Option<[VectorId; 2]>,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// A block's layers within their unit.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The norm before each half.
    pub norms: [Norm; 2],
    /// The start of the attention half.
    pub qkv: QkvLayers,
    /// The norms of its heads.
    pub head_norms: Option<HeadNorms>,
    /// The start of the feed-forward half.
    pub expansion: ExpansionLayers,
    /// The last layer of each half.
    pub outputs: [Dense; 2],
    /// A learnt gate for each half.
    pub gates: Option<[VectorId; 2]>,
}

/// Some of a block's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layers {
    /// Those that make queries, keys and values.
    Qkv,
    /// The last of the attention half.
    Out,
    /// Those of the feed-forward half.
    Mlp,
}

impl Layers {
    /// All of a block's.
    pub const ALL: [Self; 3] = [Self::Qkv, Self::Out, Self::Mlp];

    /// The name that `--keep-bf16` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Qkv => "qkv",
            Self::Out => "out",
            Self::Mlp => "mlp",
        }
    }
}

impl Block {
    /// The layers that `layers` stands for.
    pub fn layers(&self, layers: Layers) -> Vec<Dense> {
        match (layers, self.qkv, self.expansion) {
            (Layers::Qkv, QkvLayers::Apart(all), _) => all.to_vec(),
            (Layers::Qkv, QkvLayers::Interleaved(all), _) => vec![all],
            (Layers::Out, ..) => vec![self.outputs[0]],
            (Layers::Mlp, _, ExpansionLayers::Gated { gate, up }) => vec![gate, up, self.outputs[1]],
            (Layers::Mlp, _, ExpansionLayers::Plain(first, _)) => vec![first, self.outputs[1]],
        }
    }

    /// Runs both halves.
    pub fn run(&self, stage: &mut Stage, held: &Held, scratch: &Scratch, sequence: Sequence) -> Result<()> {
        stage.record(self.attention(held, scratch, sequence))?;
        stage.record(self.feed_forward(held, scratch, sequence))
    }

    /// The first half.
    pub fn attention(&self, held: &Held, scratch: &Scratch, sequence: Sequence) -> SelfAttention {
        let (rows, [_, wide, queries, keys, values]) = (sequence.hidden.rows(), scratch.buffers);
        let [query_width, key_width] = scratch.shape.attention_widths();
        let head_norm =
            |HeadNorms { gains, epsilon }, part: usize| HeadNorm { weight: gains.map(|ids| held[ids[part]]), epsilon };
        SelfAttention {
            branch: self.branch(0, held, scratch, sequence),
            qkv: match self.qkv {
                QkvLayers::Apart(layers) => Qkv::Apart(layers.map(|layer| layer.bind(held))),
                QkvLayers::Interleaved(layer) => Qkv::Interleaved(layer.bind(held)),
            },
            head_width: scratch.shape.head_width,
            head_norms: self.head_norms.map(|norms| [0, 1].map(|part| head_norm(norms, part))),
            angles: sequence.angles,
            causal: scratch.shape.causal,
            quantises_attention: false,
            heads: [queries.view(rows, query_width), keys.view(rows, key_width), values.view(rows, key_width)],
            scratch: wide,
        }
    }

    /// The second half.
    pub fn feed_forward(&self, held: &Held, scratch: &Scratch, sequence: Sequence) -> FeedForward {
        FeedForward {
            branch: self.branch(1, held, scratch, sequence),
            expansion: match self.expansion {
                ExpansionLayers::Gated { gate, up } => Expansion::Gated { gate: gate.bind(held), up: up.bind(held) },
                ExpansionLayers::Plain(layer, function) => Expansion::Plain(layer.bind(held), function),
            },
            scratch: [scratch.buffers[1], scratch.buffers[2]],
        }
    }

    fn branch(
        &self,
        half: usize,
        held: &Held,
        scratch: &Scratch,
        Sequence { hidden, steering, .. }: Sequence,
    ) -> Branch {
        let steered = steering.map(|Steering { choices, table }| {
            let entries = table.rows() / 6;
            let [shifts, scales, gates] =
                [0, 1, 2].map(|index| 3 * half + index).map(|at| table.slice(at * entries..(at + 1) * entries));
            (Modulation { choices, shifts, scales }, Gates { table: gates, choices: Some(choices) })
        });
        let learnt = self.gates.map(|ids| Gates { table: held[ids[half]], choices: None });
        Branch {
            hidden,
            norm: self.norms[half].bind(held),
            modulation: steered.map(|(modulation, _)| modulation),
            output: self.outputs[half].bind(held),
            gates: steered.map(|(_, gates)| gates).or(learnt),
            scratch: scratch.buffers[0].view(chunk_rows(hidden.rows()), hidden.width()),
            quantised: scratch.quantised,
        }
    }
}

/// The rows of each of as few and as equal chunks as may be. Nothing but the length decides, so neither does the plan.
fn chunk_rows(rows: usize) -> usize {
    rows.div_ceil(rows.div_ceil(LONGEST_CHUNK).max(1)).next_multiple_of(CHUNK_STEP).min(rows)
}
