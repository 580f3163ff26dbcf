//! Products of matrices with a few tokens, which cost only the reading of the weights.

use dipper_ops::operations::{
    Activation, Add, Epilogue, Experts, GatedLinear, HeadLinear, Linear, Norm, Route, Scoring,
};
use dipper_ops::{Format, GROUP, PANEL, Result, Tensor, Weights};

use super::{activation_bytes, epilogue_bytes};
use crate::Cuda;
use crate::kernel::Argument::{
    Constant, Flag, Number, Optional, Pointer, Read, Records, Stack, Value, Word, Words, Write,
};
use crate::kernel::{Argument, Kernel, Named};
use crate::launch::Grid;

const LAYOUT: &str = include_str!("layout.cuh");
const PRODUCT: &str = include_str!("product.cuh");
static PROJECT: Kernel = Kernel { entry: "project", sources: &[LAYOUT, PRODUCT, include_str!("project.cu")] };
static HEADS: Kernel = Kernel { entry: "project_heads", sources: &[LAYOUT, PRODUCT, include_str!("heads.cu")] };
static EXPERTS: Kernel = Kernel { entry: "project_experts", sources: &[LAYOUT, PRODUCT, include_str!("experts.cu")] };

/// The most rows of a step that counts as decoding.
pub const MOST_TOKENS: usize = 8;
/// The most matrices that one launch multiplies by the same input.
pub const MOST_MATRICES: usize = 6;
/// The most experts that a row chooses: a lane of a warp looks at each.
const MOST_CHOICES: usize = 32;
/// The most that a product routes between.
pub const MOST_ROUTED: usize = 256;

/// A block has a multiprocessor to itself. With registers capped so that two fit, K3 took a quarter longer.
const THREADS: usize = 512;
const WARPS: usize = THREADS / 32;
/// The columns of FP8 weights that a warp reads in a step.
const FP8_STEP: usize = 512;
/// The most sums that a block keeps in shared memory.
const MOST_SUMS: usize = 4096;

/// Whether every row of these tensors can be read 16 bytes at a time.
pub fn is_in_quads(cuda: &Cuda, tensors: impl IntoIterator<Item = Tensor>) -> bool {
    tensors.into_iter().all(|tensor| tensor.width().is_multiple_of(4) && cuda.address(tensor).is_multiple_of(16))
}

/// A tensor to write, or null.
fn written(cuda: &Cuda, tensor: Option<Tensor>) -> Argument<'static> {
    Pointer("float", tensor.map_or(0, |tensor| cuda.address(tensor)))
}

/// How matrices of one format and width are read: `Layout` in `layout.cuh`, and the shared memory of `Product`.
struct Layout {
    tile_rows: usize,
    /// What a token's input takes.
    input_bytes: usize,
}

impl Layout {
    fn of(weights: Weights) -> Self {
        let (tile_rows, step_columns) = match weights.format {
            Format::F32 => (4, 128),
            Format::Bf16 => (4, 256),
            Format::Fp8Blocks(_) => (4, FP8_STEP),
            Format::Mxfp4 => (4, 1024),
            Format::Int8 => (PANEL, 128),
            Format::Int4 => (PANEL, 256),
            Format::Int8Rows | Format::Int8Rotated | Format::Fp8Rows => unreachable!("`linear` refuses them"),
        };
        let columns = weights.columns.next_multiple_of(step_columns);
        Self {
            tile_rows,
            input_bytes: if weights.format.is_grouped() { columns + 4 * columns / GROUP } else { 4 * columns },
        }
    }

    fn tiles(&self, weights: Weights) -> usize {
        weights.rows.div_ceil(self.tile_rows)
    }

    fn shared_bytes(&self, tokens: usize, sums: usize) -> usize {
        tokens * (self.input_bytes + 4 * WARPS * (1 + self.tile_rows)) + 4 * sums
    }

    /// How many of `tokens` a block can take at once, as a power of two.
    fn tokens_at_once(&self, cuda: &Cuda, tokens: usize) -> Option<usize> {
        let sizes = (0..=tokens.next_power_of_two().ilog2()).rev().map(|power| 1 << power);
        sizes.into_iter().find(|size| self.shared_bytes(*size, MOST_SUMS) <= cuda.architecture.shared_bytes)
    }

    /// The grid for `bundles` of `bundle` tiles, each met by `y · z` sets of `tokens` inputs. It has a block for each
    /// multiprocessor, unless their sums would not fit.
    fn grid(&self, cuda: &Cuda, [bundles, bundle]: [usize; 2], tokens: usize, [y, z]: [usize; 2]) -> Grid {
        let (wave, bundle_sums) = ((cuda.multiprocessors / (y * z).max(1)).max(1), bundle * self.tile_rows * tokens);
        let blocks = bundles.div_ceil(MOST_SUMS / bundle_sums).next_multiple_of(wave).min(bundles);
        let shared_bytes = self.shared_bytes(tokens, bundles.div_ceil(blocks) * bundle_sums);
        Grid { blocks: [blocks, y, z], threads: THREADS, shared_bytes }
    }
}

/// Whether these kernels can multiply `weights` by `input`.
pub fn applies(cuda: &Cuda, input: Tensor, weights: Weights) -> bool {
    input.rows() <= MOST_TOKENS && is_in_quads(cuda, [input]) && can_read(cuda, weights)
}

fn can_read(cuda: &Cuda, weights: Weights) -> bool {
    // A lane's 16 columns of four rows must have one scale.
    let has_even_scales = match weights.format {
        Format::Fp8Blocks(block) => {
            block.rows().is_multiple_of(4) && block.columns() >= 16 && FP8_STEP.is_multiple_of(block.columns())
        }
        _ => true,
    };
    has_even_scales
        && weights.format.code_bytes(1, weights.columns).is_multiple_of(16)
        && Layout::of(weights).tokens_at_once(cuda, 1).is_some()
}

/// Products with one input and in one format, with what comes just before and after them.
pub struct Projections<'a> {
    /// A norm of whole rows that makes the input.
    pub norm: Option<Norm>,
    /// From one to [`MOST_MATRICES`].
    pub linears: &'a [Linear],
    /// An addition of the only product's output.
    pub add: Option<Add>,
}

pub fn linear(cuda: &mut Cuda, linear: &Linear) -> Result<()> {
    projections(cuda, &Projections { norm: None, linears: std::slice::from_ref(linear), add: None })
}

pub fn projections(cuda: &mut Cuda, projections: &Projections) -> Result<()> {
    project(cuda, projections, None)
}

pub fn applies_to_gated(cuda: &Cuda, gated: &GatedLinear) -> bool {
    gated.gate.format == gated.up.format && applies(cuda, gated.input, gated.gate)
}

/// `norm`, of whole rows, makes the input.
pub fn gated_linear(cuda: &mut Cuda, norm: Option<Norm>, gated: &GatedLinear) -> Result<()> {
    let linears = [gated.gate, gated.up].map(|weights| Linear::new(gated.input, weights, gated.output));
    project(cuda, &Projections { norm, linears: &linears, add: None }, Some(gated.activation))
}

/// With an `activation`, the two products are a gate and its partner.
fn project(
    cuda: &mut Cuda,
    &Projections { norm, linears, add }: &Projections,
    activation: Option<Activation>,
) -> Result<()> {
    let (layout, input) = (Layout::of(linears[0].weights), norm.map_or(linears[0].input, |norm| norm.input));
    let epilogues: [_; MOST_MATRICES] = std::array::from_fn(|index| {
        epilogue_bytes(linears.get(index).map_or(Epilogue::Store, |linear| linear.epilogue))
    });
    let (mut targets, mut tiles) = ([[("", Word(0)); 4]; MOST_MATRICES], 0);
    for ((target, linear), epilogue) in targets.iter_mut().zip(linears).zip(&epilogues) {
        *target = [
            ("weights", Stack(linear.weights)),
            ("output", Write(linear.output)),
            ("epilogue", Value("Epilogue", 4, epilogue)),
            ("first_tile", Word(tiles)),
        ];
        tiles += layout.tiles(linear.weights);
    }
    let bundle = if activation.is_some() { 2 } else { 1 };
    let at_once = layout.tokens_at_once(cuda, input.rows()).expect("`applies` has found room for one token");
    let function = activation_bytes(activation.unwrap_or(Activation::Silu));
    let arguments = [
        ("TOKENS", Constant(at_once)),
        ("GATED", Flag(activation.is_some())),
        ("targets", Records(linears.len(), targets[..linears.len()].as_flattened())),
        ("input", Read(input)),
        ("norm", Optional(norm.map(|norm| norm.weight))),
        ("normalised", written(cuda, norm.map(|norm| norm.output))),
        ("total", written(cuda, add.map(|add| add.target))),
        ("epsilon", Number(norm.map_or(0.0, |norm| norm.epsilon))),
        ("share", Number(add.map_or(0.0, |add| add.scale))),
        ("activation", Value("Activation", 4, &function)),
        ("tokens", Word(input.rows())),
        ("bundles", Word(tiles / bundle)),
    ];
    let grid = layout.grid(cuda, [tiles / bundle, bundle], at_once, [input.rows().div_ceil(at_once), 1]);
    cuda.launch(&PROJECT, grid, &[&arguments])
}

pub fn applies_to_heads(cuda: &Cuda, heads: &HeadLinear) -> bool {
    heads.carried().is_multiple_of(4) && heads.weights.count < 1 << 16 && applies(cuda, heads.input, heads.weights)
}

pub fn head_linear(cuda: &mut Cuda, heads @ &HeadLinear { input, weights, output }: &HeadLinear) -> Result<()> {
    let layout = Layout::of(weights);
    let at_once = layout.tokens_at_once(cuda, input.rows()).expect("`applies` has found room for one token");
    let arguments = [
        ("TOKENS", Constant(at_once)),
        ("weights", Stack(weights)),
        ("input", Read(input)),
        ("output", Write(output)),
        ("carried", Word(heads.carried())),
        ("tokens", Word(input.rows())),
        ("bundles", Word(layout.tiles(weights))),
    ];
    let grid = layout.grid(cuda, [layout.tiles(weights), 1], at_once, [input.rows().div_ceil(at_once), weights.count]);
    cuda.launch(&HEADS, grid, &[&arguments])
}

pub fn applies_to_experts(cuda: &Cuda, experts: &Experts) -> bool {
    experts.choices.width() <= MOST_CHOICES
        && applies(cuda, experts.input, experts.gate)
        && is_in_quads(cuda, [experts.scratch])
        && can_read(cuda, experts.down)
}

/// One launch for the gate and up matrices of all chosen experts, and one for their down matrices. They also do
/// the work of `route`, which makes the choices from at most [`MOST_ROUTED`] experts.
pub fn experts(cuda: &mut Cuda, route: Option<&Route>, experts: &Experts) -> Result<()> {
    let Experts { input, choices, first, gate, up, down, activation, scratch, output } = *experts;
    let function = activation_bytes(activation);
    let routed = route.map_or(0, |route| route.logits.width());
    let both: [Named; 13] = [
        ("OWN_EXPERTS", Constant(routed.div_ceil(32).next_power_of_two())),
        ("TOKENS", Constant(1)),
        ("choices", Words(Some(choices))),
        ("chosen", Word(choices.width())),
        ("first", Word(first)),
        ("logits", Optional(route.map(|route| route.logits))),
        ("bias", Optional(route.and_then(|route| route.bias))),
        ("shares", written(cuda, route.map(|route| route.weights))),
        ("routed", Word(routed)),
        ("is_softmax", Word(route.is_some_and(|route| route.scoring == Scoring::Softmax).into())),
        ("renormalises", Word(route.is_some_and(|route| route.renormalise).into())),
        ("scale", Number(route.map_or(0.0, |route| route.scale))),
        ("activation", Value("Activation", 4, &function)),
    ];
    for (bundle, [weights, partner], input, output) in
        [(2, [gate, up], input, scratch), (1, [down; 2], scratch, output)]
    {
        let layout = Layout::of(weights);
        let arguments = [
            ("GATED", Flag(bundle == 2)),
            ("bundles", Word(layout.tiles(weights))),
            ("weights", Stack(weights)),
            ("partner", Stack(partner)),
            ("input", Read(input)),
            ("output", Write(output)),
        ];
        let pairs = [choices.width().min(weights.count), choices.rows()];
        cuda.launch(&EXPERTS, layout.grid(cuda, [layout.tiles(weights), bundle], 1, pairs), &[&both, &arguments])?;
    }
    Ok(())
}
