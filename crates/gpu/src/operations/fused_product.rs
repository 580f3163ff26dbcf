//! Products whose sums go straight through what follows them in a transformer block.
//!
//! Each of their kernels, in WGSL or in Metal's own language, takes the same arguments and has the same endings.

use std::sync::Arc;

use dipper_ops::operations::{Activation, Epilogue, Gates, Heads, Projection, QuantisedLinear};
use dipper_ops::{Format, Result, Tensor};

use super::TILES;
use super::elementwise::Update;
use super::linear_cooperative::{pack, packed_room};
use super::quantise::FORMATS;
use crate::Gpu;
use crate::cooperative::Matrices;
use crate::kernel::Argument::{Constant, Flag, Number, Read, ReadChunks, ReadQuads, ReadWords, Tile, Word, WriteQuads};
use crate::kernel::{Kernel, Named, is_aligned};
use crate::launch::{Batch, Grid};
use crate::weights::DECODING;

/// The tile of a kernel in WGSL, and its endings.
pub const STRIPS: &str = include_str!("strips.wgsl");
const OPERANDS: &str = include_str!("quantised_operands.wgsl");
const COOPERATIVE: &str = include_str!("quantised_cooperative.wgsl");
static DOTS: Kernel =
    Kernel { entry: "quantised_dots", sources: &[DECODING, STRIPS, OPERANDS, include_str!("quantised_dots.wgsl")] };
/// These two share an entry, and are told apart by their tiles.
static SMALL_TILES: Kernel =
    Kernel { entry: "quantised_cooperative", sources: &[DECODING, STRIPS, OPERANDS, TILES, COOPERATIVE] };
static LARGE_TILES: Kernel = Kernel {
    entry: "quantised_cooperative",
    sources: &[DECODING, STRIPS, OPERANDS, include_str!("tiles_in_quads.wgsl"), COOPERATIVE],
};

/// The matrix rows in a tile, which are the channels of one of H3's heads.
pub const ROWS: usize = 128;
/// The most products of codes whose sum is sure to fit in the 24 bits of an `f32`.
const RUN: usize = 1024;
/// The columns that a kernel in WGSL loads at once.
const DEPTH: usize = 64;
/// The vectors that go through all the weights together.
const BAND: usize = 2048;

/// A kernel for fused products, and the shape of its work.
#[derive(Clone, Copy)]
pub struct Multiplier {
    pub kernel: &'static Kernel,
    pub threads: usize,
    /// The vectors in a tile.
    pub vectors: usize,
    pub matrices: Option<Matrices>,
}

impl Multiplier {
    /// The one for int8 that every device has.
    pub const DOTS: Self = Self { kernel: &DOTS, threads: 128, vectors: 64, matrices: None };

    /// The one for int8 with cooperative matrices. GPUs with small tiles have fewer registers.
    pub fn cooperative(matrices: Matrices) -> Self {
        let (kernel, vectors) = if matrices.tile > 8 { (&LARGE_TILES, 64) } else { (&SMALL_TILES, 32) };
        Self { kernel, vectors, matrices: Some(matrices), ..Self::DOTS }
    }

    /// One with TensorOps, in which each of eight SIMD groups has 32 by 32 sums.
    pub fn tensors(kernel: &'static Kernel) -> Self {
        Self { kernel, threads: 256, ..Self::DOTS }
    }

    fn constants(self) -> [Named<'static>; 7] {
        let Matrices { tile, subgroup } = self.matrices.unwrap_or(Matrices { tile: 0, subgroup: self.threads });
        [
            ("ROWS", Constant(ROWS)),
            ("VECTORS", Constant(self.vectors)),
            ("DEPTH", Constant(DEPTH)),
            ("RUN", Constant(RUN)),
            ("TILE", if self.matrices.is_some() { Tile(tile) } else { Constant(tile) }),
            ("SUBGROUP", Constant(subgroup)),
            ("ACROSS", Constant((self.threads / subgroup).min(4))),
        ]
    }
}

/// The vectors that meet the weights.
#[derive(Clone, Copy)]
pub enum Input {
    /// `[T, columns]`, for weights in BF16.
    Values(Tensor),
    /// For weights in int8, as [`QuantisedLinear`] takes them.
    Codes { codes: Tensor, scales: Tensor, span: usize },
}

/// What becomes of the sums, once they have their bias.
#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant, reason = "it lives on the stack for one call")]
pub enum Ending {
    Plain(Epilogue),
    /// `output = silu(output) ⊙ sums`
    Swiglu,
    /// `output += gates ⊙ sums`
    Gate(Gates),
    /// The output gets the heads that `like` makes. With `others`, those are every third head: the keys after them are
    /// treated alike, but for their gain, and the values after those are left as they are.
    Heads {
        like: Heads,
        others: Option<[Heads; 2]>,
    },
}

impl Ending {
    /// The one that does what `update` does, if there is one.
    pub fn of(update: Update) -> Option<Self> {
        match update {
            Update::Store => Some(Self::Plain(Epilogue::Store)),
            Update::Scale(factor) => Some(Self::Plain(Epilogue::Scale(factor))),
            Update::Add(1.0) => Some(Self::Plain(Epilogue::Accumulate)),
            Update::Activate(Activation::Silu) => Some(Self::Swiglu),
            _ => None,
        }
    }
}

/// A product with its bias and its ending.
#[derive(Clone, Copy)]
pub struct FusedProduct {
    pub input: Input,
    pub projection: Projection,
    pub ending: Ending,
    pub output: Tensor,
}

impl From<&QuantisedLinear> for FusedProduct {
    fn from(&QuantisedLinear { codes, scales, span, weights, epilogue, output }: &QuantisedLinear) -> Self {
        let (input, projection) = (Input::Codes { codes, scales, span }, Projection { weights, bias: None });
        Self { input, projection, ending: Ending::Plain(epilogue), output }
    }
}

impl FusedProduct {
    /// Whether the device has a kernel for these formats, shapes and alignments.
    pub fn suits(&self, gpu: &Gpu) -> bool {
        let Projection { weights, bias } = self.projection;
        let takes_input = match self.input {
            Input::Values(values) => {
                let vectors = values.rows().min(packed_room(gpu, weights));
                weights.format == Format::Bf16
                    && is_aligned(values)
                    && gpu.limits.extras.bf16_tensors.is_some_and(|tensors| self.suits_tensors(gpu, tensors, vectors))
            }
            Input::Codes { codes, span, .. } => {
                FORMATS.contains(&weights.format) && is_aligned(codes) && (span == weights.columns || span <= RUN)
            }
        };
        takes_input
            && weights.columns.is_multiple_of(16)
            && is_aligned(self.output)
            && bias.is_none_or(is_aligned)
            && self.ending_suits(gpu)
    }

    fn ending_suits(&self, gpu: &Gpu) -> bool {
        match self.ending {
            Ending::Plain(_) | Ending::Swiglu => true,
            Ending::Gate(gates) => is_aligned(gates.table),
            Ending::Heads { like, others } => {
                let pieces = &gpu.stacks[self.projection.weights.id].pieces;
                let mut tensors = others.iter().flatten().chain([&like]).flat_map(|heads| {
                    [Some(heads.output), heads.angles, heads.norm.and_then(|norm| norm.weight)].into_iter().flatten()
                });
                like.head_width() == ROWS
                    && like.angles.is_none_or(|angles| angles.width().is_multiple_of(8))
                    && pieces.iter().all(|piece| piece.rows.start.is_multiple_of(ROWS))
                    && tensors.all(is_aligned)
            }
        }
    }

    /// TensorOps read whole tiles, and are reported to misread rows that lie 2¹⁶ values apart.
    fn suits_tensors(&self, gpu: &Gpu, tensors: Multiplier, vectors: usize) -> bool {
        let (weights, pieces) = (self.projection.weights, &gpu.stacks[self.projection.weights.id].pieces);
        vectors >= tensors.vectors
            && weights.columns.next_multiple_of(ROWS) < 1 << 16
            && pieces.iter().all(|piece| piece.rows.len() >= ROWS)
    }

    /// Records a product that [`suits`](Self::suits) the device.
    pub fn record(&self, gpu: &mut Gpu) -> Result<()> {
        let (weights, extras) = (self.projection.weights, gpu.limits.extras);
        match self.input {
            Input::Values(values) => {
                let tensors = extras.bf16_tensors.expect("the product suits the device");
                for batch in gpu.batches(values.rows(), packed_room(gpu, weights), &[values, self.output]) {
                    let packed = pack(gpu, batch.of(values), 0)?;
                    self.launch(gpu, tensors, [packed, gpu.workspace], weights.columns, &batch)?;
                }
            }
            Input::Codes { codes, scales, span } => {
                for batch in gpu.batches(codes.rows(), usize::MAX, &[codes, self.output]) {
                    let tensors = extras.int8_tensors.filter(|each| self.suits_tensors(gpu, *each, batch.rows.len()));
                    let multiplier = tensors.or(extras.int8_matrices).unwrap_or(Multiplier::DOTS);
                    self.launch(gpu, multiplier, [batch.of(codes), batch.of(scales)], span, &batch)?;
                }
            }
        }
        Ok(())
    }

    fn launch(
        &self,
        gpu: &mut Gpu,
        multiplier: Multiplier,
        [input, scales]: [Tensor; 2],
        span: usize,
        batch: &Batch,
    ) -> Result<()> {
        let (Projection { weights, bias }, vectors) = (self.projection, batch.rows.len());
        let arguments = [
            ("IS_BF16", Flag(weights.format == Format::Bf16)),
            ("SPANNED", Flag(span < weights.columns)),
            ("input", ReadChunks(input)),
            ("vector_scales", Read(scales)),
            ("bias", ReadQuads(bias.unwrap_or(gpu.unused))),
            ("output", WriteQuads(batch.of(self.output))),
            ("vectors", Word(vectors)),
            ("band", Word(BAND.div_ceil(multiplier.vectors))),
            ("span", Word(span)),
            ("biased", Word(bias.is_some().into())),
            ("input_width", Word(input.width())),
            ("output_width", Word(self.output.width())),
        ];
        let (ending, heads) = (self.ending_arguments(gpu, batch), self.head_arguments(gpu, batch));
        for piece in &Arc::clone(&gpu.stacks[weights.id]).pieces {
            let tiles = vectors.div_ceil(multiplier.vectors) * piece.rows.len().div_ceil(ROWS);
            let work = vectors * piece.rows.len() * weights.columns;
            let work = multiplier.matrices.map_or(work, |matrices| matrices.cost(work));
            let lists = [&multiplier.constants()[..], &arguments, &ending, &heads, &piece.arguments(weights)];
            gpu.launch(multiplier.kernel, Grid::new(tiles, multiplier.threads).costing(vectors, work), &lists)?;
        }
        Ok(())
    }

    fn ending_arguments(&self, gpu: &Gpu, batch: &Batch) -> [Named<'static>; 5] {
        let (kind, factor, gates) = match self.ending {
            Ending::Plain(Epilogue::Store) | Ending::Heads { .. } => (0, 0.0, None),
            Ending::Plain(Epilogue::Scale(factor)) => (1, factor, None),
            Ending::Plain(Epilogue::Accumulate) => (2, 0.0, None),
            Ending::Swiglu => (3, 0.0, None),
            Ending::Gate(gates) => (4, 0.0, Some(gates)),
        };
        let (table, choices) = gates.map_or((gpu.unused, None), |gates| (gates.table, gates.choices));
        [
            ("ending", Word(kind)),
            ("factor", Number(factor)),
            ("gates", ReadQuads(table)),
            ("choices", ReadWords(choices.map_or(gpu.unused, |choices| batch.of(choices)))),
            ("entries", Word(choices.map_or(1, |_| table.rows()))),
        ]
    }

    fn head_arguments(&self, gpu: &Gpu, batch: &Batch) -> [Named<'static>; 11] {
        let (like, others) = match self.ending {
            Ending::Heads { like, others } => (Some(like), others),
            _ => (None, None),
        };
        let (norm, angles) = like.map_or((None, None), |heads| (heads.norm, heads.angles));
        let gain = |heads: Option<Heads>| heads?.norm?.weight;
        let [keys, values] = others.map_or([self.output; 2], |others| others.map(|heads| heads.output));
        [
            ("HEADS", Flag(like.is_some())),
            ("keys", WriteQuads(batch.of(keys))),
            ("values", WriteQuads(batch.of(values))),
            ("query_gain", ReadQuads(gain(like).unwrap_or(gpu.unused))),
            ("key_gain", ReadQuads(gain(others.map(|[keys, _]| keys).or(like)).unwrap_or(gpu.unused))),
            ("angles", ReadQuads(angles.map_or(gpu.unused, |angles| batch.of(angles)))),
            ("parts", Word(others.map_or(1, |_| 3))),
            ("normalised", Word(norm.is_some().into())),
            ("weighted", Word(gain(like).is_some().into())),
            ("pairs", Word(angles.map_or(0, Tensor::width) / 2)),
            ("epsilon", Number(norm.map_or(0.0, |norm| norm.epsilon))),
        ]
    }
}
