//! The two halves of a transformer block that sees its whole sequence at once, as all of H3's transformers do.
//!
//! Each is defined by its parts, which take the rows in chunks. Since nothing but the residual stream is defined
//! afterwards, a back end with a form of its own may keep what it likes in the scratch, in 16 or 8 bits.
//!
//! Any of the projections may have weights in one of [`Format::EIGHT_BIT`]. Its input is then quantised first.

use std::ops::Range;

use super::{
    Activate, Activation, Add, AddBias, Attention, Definition, Epilogue, Function, GatedAdd, GatedLinear, Gates, Glu,
    HeadNorm, Heads, Linear, ModulatedNorm, Modulation, Normalisation, Operation, Projection, Quantise,
    QuantisedAttention, chunks,
};
use crate::eight_bit::ROTATED;
use crate::{Format, Store, Tensor};

/// Room for a chunk of any projection's input in 8 bits. Both tensors are left undefined.
#[derive(Clone, Copy, Debug)]
pub struct QuantisedScratch {
    /// For [`Quantise::codes`].
    pub codes: Tensor,
    /// For [`Quantise::scales`].
    pub scales: Tensor,
}

impl QuantisedScratch {
    /// The shapes of the two tensors, for chunks of `rows` rows and inputs of up to `columns` columns.
    pub fn shapes(rows: usize, columns: usize) -> [[usize; 2]; 2] {
        [[rows, columns.div_ceil(4)], [rows, columns.div_ceil(ROTATED)]]
    }
}

/// The input of one or more projections, which is quantised once for those in a row that share a format.
struct Input<'a> {
    branch: &'a Branch,
    values: Tensor,
    span: usize,
    quantised: Option<Quantise>,
}

impl<'a> Input<'a> {
    /// An input with one scale for each row.
    fn new(branch: &'a Branch, values: Tensor) -> Self {
        Self { branch, values, span: values.width(), quantised: None }
    }

    fn project(&mut self, projection: Projection, output: Tensor) -> Vec<Operation> {
        let Projection { weights, bias } = projection;
        if !weights.format.is_eight_bit() {
            return vec![projection.apply(self.values, output)];
        }
        let held = self.quantised.filter(|held| held.format == weights.format);
        let quantise = held.unwrap_or_else(|| self.branch.quantise(self.values, weights.format, self.span));
        self.quantised = Some(quantise);
        let product = quantise.multiply(weights, Epilogue::Store, output);
        let bias = bias.map(|bias| AddBias { bias, target: output }.into());
        [held.is_none().then(|| quantise.into()), Some(product.into()), bias].into_iter().flatten().collect()
    }
}

/// The way from the residual stream into a half block and back:
/// `hidden += gates ⊙ output(f(modulated_norm(hidden)))`.
#[derive(Clone, Copy, Debug)]
pub struct Branch {
    /// `[T, width]`, updated.
    pub hidden: Tensor,
    /// The normalisation on the way in.
    pub norm: Normalisation,
    /// Its shift and scale.
    pub modulation: Option<Modulation>,
    /// The projection on the way out.
    pub output: Projection,
    /// Without them, the gate is 1.
    pub gates: Option<Gates>,
    /// `[C, width]`, left undefined. `C` is the number of rows in a chunk.
    pub scratch: Tensor,
    /// Needed if any projection of the half has weights in 8 bits.
    pub quantised: Option<QuantisedScratch>,
}

impl Branch {
    /// The rows of each chunk.
    pub fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        chunks(self.hidden.rows(), self.scratch.rows())
    }

    /// Normalises a chunk into the scratch.
    pub fn enter(&self, rows: Range<usize>) -> ModulatedNorm {
        let modulation = self.modulation.map(|all| Modulation { choices: all.choices.slice(rows.clone()), ..all });
        let output = self.scratch.slice(0..rows.len());
        ModulatedNorm { input: self.hidden.slice(rows), norm: self.norm, modulation, output }
    }

    /// Rounds a chunk's `input` into the scratch for 8 bits.
    pub fn quantise(&self, input: Tensor, format: Format, span: usize) -> Quantise {
        let (room, [rows, columns]) = (self.quantised.expect("a half with 8-bit weights has room"), input.shape());
        let (codes, scales) = (room.codes.view(rows, columns / 4), room.scales.view(rows, columns.div_ceil(span)));
        Quantise { input, format, span, codes, scales }
    }

    /// Projects a chunk's `result`, in 8 bits with a scale for each `span` columns, and adds it to the residual stream.
    fn leave(&self, rows: Range<usize>, result: Tensor, span: usize) -> Vec<Operation> {
        let (update, target) = (self.scratch.slice(0..rows.len()), self.hidden.slice(rows.clone()));
        let Projection { weights, bias } = self.output;
        let add = match (self.gates, bias) {
            (None, None) if !weights.format.is_eight_bit() => {
                return vec![Linear { input: result, weights, epilogue: Epilogue::Accumulate, output: target }.into()];
            }
            (None, _) => Add { input: update, scale: 1.0, target }.into(),
            (Some(all), _) => {
                let gates = Gates { choices: all.choices.map(|choices| choices.slice(rows)), ..all };
                GatedAdd { input: update, gates, target }.into()
            }
        };
        [Input { span, ..Input::new(self, result) }.project(self.output, update), vec![add]].concat()
    }

    /// Whether a chunk of the input of each of these projections, and of the last one, can be quantised if need be.
    fn can_quantise(&self, projections: &[Projection], result_width: usize) -> bool {
        let inputs = projections.iter().map(|each| (each, self.hidden.width())).chain([(&self.output, result_width)]);
        inputs.filter(|(projection, _)| projection.weights.format.is_eight_bit()).all(|(_, columns)| {
            let [codes, scales] =
                QuantisedScratch::shapes(self.scratch.rows(), columns).map(|[rows, width]| rows * width);
            columns > 0 && self.quantised.is_some_and(|room| room.codes.size() >= codes && room.scales.size() >= scales)
        })
    }

    /// Whether it can be cut into chunks, each with room for rows of these widths in these tensors.
    fn has_room(&self, rooms: &[(Tensor, usize)]) -> bool {
        let choices = [self.modulation.map(|all| all.choices), self.gates.and_then(|all| all.choices)];
        self.scratch.rows() > 0
            && choices.iter().flatten().all(|choices| choices.rows() == self.hidden.rows())
            && rooms.iter().all(|(room, width)| room.size() >= self.scratch.rows() * width)
    }
}

/// The projections to queries, keys and values.
#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant, reason = "an operation lives on the stack for one call")]
pub enum Qkv {
    /// One for each.
    Apart([Projection; 3]),
    /// One for all, whose outputs are ordered `[head][query, key, value][d]`.
    Interleaved(Projection),
}

impl Qkv {
    /// The projections.
    pub fn projections(&self) -> &[Projection] {
        match self {
            Self::Apart(projections) => projections,
            Self::Interleaved(projection) => std::slice::from_ref(projection),
        }
    }
}

/// The attention half: project, normalise and turn the queries and keys, attend with the usual scale of `1/√d`.
#[derive(Clone, Copy, Debug)]
pub struct SelfAttention {
    /// The way in and out.
    pub branch: Branch,
    /// The projections.
    pub qkv: Qkv,
    /// The channels of a head.
    pub head_width: usize,
    /// The normalisation of the queries' and of the keys' heads.
    pub head_norms: Option<[HeadNorm; 2]>,
    /// `[T, 2n]`, as [`Heads`] takes them.
    pub angles: Option<Tensor>,
    /// Whether a row sees only the rows up to itself.
    pub causal: bool,
    /// Whether it attends by [`QuantisedAttention`].
    pub quantises_attention: bool,
    /// For the queries `[T, heads · d]`, and the keys and values `[T, key_heads · d]`. Left undefined.
    pub heads: [Tensor; 3],
    /// Room for a chunk of the widest projection in `qkv`. Left undefined.
    pub scratch: Tensor,
}

impl SelfAttention {
    /// The unfused form.
    pub fn parts(&self) -> Vec<Operation> {
        let projected = self.branch.chunks().flat_map(|rows| self.project(rows));
        projected.chain(self.branch.chunks().flat_map(|rows| self.attend(rows))).collect()
    }

    /// Fills a chunk's rows of `heads`.
    fn project(&self, rows: Range<usize>) -> Vec<Operation> {
        let norm = self.branch.enter(rows.clone());
        let room = |projection: Projection| self.scratch.view(rows.len(), projection.weights.rows);
        let gather = |part: usize, input, first, stride| Heads {
            input,
            first,
            stride,
            heads: self.heads[part].width() / self.head_width,
            norm: self.head_norms.and_then(|norms| norms.get(part).copied()),
            angles: self.angles.filter(|_| part < 2).map(|angles| angles.slice(rows.clone())),
            output: self.heads[part].slice(rows.clone()),
        };
        let (mut input, mut parts) = (Input::new(&self.branch, norm.output), vec![norm.into()]);
        match self.qkv {
            Qkv::Apart([query, key, value]) => {
                for (part, projection) in [query, key].into_iter().enumerate() {
                    parts.extend(input.project(projection, room(projection)));
                    parts.push(gather(part, room(projection), 0, self.head_width).into());
                }
                parts.extend(input.project(value, self.heads[2].slice(rows.clone())));
            }
            Qkv::Interleaved(projection) => {
                parts.extend(input.project(projection, room(projection)));
                for part in 0..3 {
                    parts.push(gather(part, room(projection), part * self.head_width, 3 * self.head_width).into());
                }
            }
        }
        parts
    }

    fn attend(&self, rows: Range<usize>) -> Vec<Operation> {
        let [queries, keys, values] = self.heads;
        let seen = 0..if self.causal { rows.end } else { keys.rows() };
        let attention = Attention {
            query: queries.slice(rows.clone()),
            keys: keys.slice(seen.clone()),
            values: values.slice(seen),
            heads: queries.width() / self.head_width,
            key_heads: keys.width() / self.head_width,
            scale: self.scale(),
            causal: self.causal,
            output: self.scratch.view(rows.len(), queries.width()),
        };
        let operation = if self.quantises_attention { QuantisedAttention(attention).into() } else { attention.into() };
        [vec![operation], self.branch.leave(rows, attention.output, queries.width())].concat()
    }

    /// The factor of the scores.
    pub fn scale(&self) -> f32 {
        1.0 / (self.head_width as f32).sqrt()
    }
}

impl Definition for SelfAttention {
    fn fits(&self) -> bool {
        let (rows, [queries, keys, values]) = (self.branch.hidden.rows(), self.heads);
        let widest =
            self.qkv.projections().iter().map(|projection| projection.weights.rows).fold(queries.width(), usize::max);
        self.branch.has_room(&[(self.scratch, widest)])
            && self.branch.can_quantise(self.qkv.projections(), queries.width())
            && self.heads.iter().all(|heads| heads.rows() == rows && heads.width().is_multiple_of(self.head_width))
            && keys.width() > 0
            && keys.width() == values.width()
            && match self.qkv {
                Qkv::Apart(projections) => projections.map(|each| each.weights.rows) == self.heads.map(Tensor::width),
                Qkv::Interleaved(all) => [all.weights.rows, 3 * keys.width()] == [3 * queries.width(); 2],
            }
            && self.angles.is_none_or(|angles| angles.rows() == rows)
            && self.parts().iter().all(|part| part.definition().fits())
    }

    fn reference(&self, store: &Store) {
        self.parts().iter().for_each(|part| part.reference(store));
    }

    fn weight_bytes(&self) -> usize {
        self.qkv.projections().iter().chain([&self.branch.output]).map(|each| each.weights.matrix_bytes()).sum()
    }
}

/// How a feed-forward block widens its input.
#[derive(Clone, Copy, Debug)]
pub enum Expansion {
    /// `silu(gate(x)) ⊙ up(x)`
    Gated {
        /// The projection that passes through SiLU.
        gate: Projection,
        /// The other one.
        up: Projection,
    },
    /// `function(projection(x))`
    Plain(Projection, Function),
}

impl Expansion {
    /// The projections, of which a plain expansion has one.
    pub fn projections(&self) -> Vec<Projection> {
        match *self {
            Self::Gated { gate, up } => vec![gate, up],
            Self::Plain(projection, _) => vec![projection],
        }
    }
}

/// The feed-forward half.
#[derive(Clone, Copy, Debug)]
pub struct FeedForward {
    /// The way in and out.
    pub branch: Branch,
    /// What happens between.
    pub expansion: Expansion,
    /// Each has room for a chunk of the inner width. Left undefined.
    pub scratch: [Tensor; 2],
}

impl FeedForward {
    /// The inner channels that share a scale in 8-bit integers. H3's largest outliers lie there, and a scale for the
    /// whole row would round all else to nothing.
    pub const INTEGER_SPAN: usize = 1024;

    /// The inner channels that share a scale, if the last projection has weights in 8 bits.
    pub fn span(&self) -> usize {
        match self.branch.output.weights.format {
            Format::Fp8Rows => self.inner_width(),
            _ => self.inner_width().min(Self::INTEGER_SPAN),
        }
    }

    /// The channels between the two projections.
    pub fn inner_width(&self) -> usize {
        self.branch.output.weights.columns
    }

    /// The unfused form.
    pub fn parts(&self) -> Vec<Operation> {
        self.branch.chunks().flat_map(|rows| self.chunk(rows)).collect()
    }

    fn chunk(&self, rows: Range<usize>) -> Vec<Operation> {
        let norm = self.branch.enter(rows.clone());
        let (mut input, activation) = (Input::new(&self.branch, norm.output), Activation::Silu);
        let is_bare = |projection: Projection| projection.bias.is_none() && !projection.weights.format.is_eight_bit();
        let [output, scratch] = self.scratch.map(|room| room.view(rows.len(), self.inner_width()));
        let expand = match self.expansion {
            Expansion::Gated { gate, up } if is_bare(gate) && is_bare(up) => {
                vec![
                    GatedLinear { input: norm.output, gate: gate.weights, up: up.weights, activation, scratch, output }
                        .into(),
                ]
            }
            Expansion::Gated { gate, up } => {
                let glu = Glu { gate: output, up: scratch, activation };
                [input.project(gate, output), input.project(up, scratch), vec![glu.into()]].concat()
            }
            Expansion::Plain(projection, function) => {
                [input.project(projection, output), vec![Activate { function, target: output }.into()]].concat()
            }
        };
        [vec![norm.into()], expand, self.branch.leave(rows, output, self.span())].concat()
    }
}

impl Definition for FeedForward {
    fn fits(&self) -> bool {
        self.branch.has_room(&self.scratch.map(|room| (room, self.inner_width())))
            && self.branch.can_quantise(&self.expansion.projections(), self.inner_width())
            && self.parts().iter().all(|part| part.definition().fits())
    }

    fn reference(&self, store: &Store) {
        self.parts().iter().for_each(|part| part.reference(store));
    }

    fn weight_bytes(&self) -> usize {
        self.expansion.projections().iter().chain([&self.branch.output]).map(|each| each.weights.matrix_bytes()).sum()
    }
}
