//! Attention in 8-bit integers, for heads of up to 128 channels.
//!
//! Three passes put some heads into the workspace, as `layout.cuh` describes, and one kernel attends to them. Means and
//! per-channel factors are taken out first (as in SageAttention, arXiv:2410.02367), and queries and keys are mixed by
//! Hadamard's matrix (as in FlashAttention-3, arXiv:2407.08608). Both products are in integers, whose sums are exact
//! on every card, where FP8's lose bits and need sm_89.

#[cfg(test)]
mod tests;

use dipper_ops::operations::{Attention, QuantisedAttention};
use dipper_ops::{Error, Result};

use super::flash::{Flash, HeadRows, query_factor};
use crate::blas::{Element, Operand};
use crate::driver::Address;
use crate::kernel::Argument::{Constant, Flag, Number, Pointer, Records, Word};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::{Cuda, WORKSPACE_BYTES};

/// `CHANNELS` and `TILE` in `layout.cuh`, and the sizes of its `Record` and its `Levels`.
const CHANNELS: usize = 128;
const TILE: usize = 128;
const RECORD_BYTES: usize = 2 * TILE * CHANNELS + 256;
const LEVELS_BYTES: usize = 6 * CHANNELS * size_of::<f32>();
/// The blocks that share the rows of a head when its moments are added up.
const SHARES: usize = 32;
/// The `Moments` that they find.
const MOMENTS_BYTES: usize = 3 * SHARES * CHANNELS * 4 * size_of::<f32>();

const PIECES: &str = include_str!("../pieces.cuh");
const LAYOUT: &str = include_str!("layout.cuh");
const INPUTS: &str = include_str!("inputs.cuh");
const SOFTMAX: &str = include_str!("softmax.cuh");
static MOMENTS: Kernel =
    Kernel { entry: "attention_moments", sources: &[PIECES, LAYOUT, INPUTS, include_str!("moments.cu")] };
static LEVELS: Kernel = Kernel { entry: "attention_levels", sources: &[LAYOUT, include_str!("levels.cu")] };
static QUANTISE: Kernel =
    Kernel { entry: "attention_quantise", sources: &[PIECES, LAYOUT, INPUTS, include_str!("quantise.cu")] };
static PORTABLE: Kernel =
    Kernel { entry: "quantised_attention", sources: &[PIECES, LAYOUT, SOFTMAX, include_str!("portable.cu")] };
static HOPPER: Kernel = Kernel {
    entry: "quantised_attention_hopper",
    sources: &[include_str!("../../hopper.cuh"), PIECES, LAYOUT, SOFTMAX, include_str!("hopper.cu")],
};

/// The kernel that attends, and the shape of its blocks.
struct Form {
    kernel: &'static Kernel,
    rows: usize,
    threads: usize,
    shared_bytes: usize,
    /// The blocks that fit on a multiprocessor.
    residents: usize,
}

impl Form {
    /// The records that Hopper's form holds.
    const STAGES: usize = 4;

    fn of(cuda: &Cuda) -> Self {
        if cuda.architecture.is_hopper() {
            let shared_bytes = 192 * CHANNELS + Self::STAGES * (RECORD_BYTES.next_multiple_of(1024) + 16);
            Self { kernel: &HOPPER, rows: 192, threads: 384, shared_bytes, residents: 1 }
        } else {
            Self { kernel: &PORTABLE, rows: 128, threads: 128, shared_bytes: 3 * TILE * CHANNELS, residents: 2 }
        }
    }
}

pub fn record(cuda: &mut Cuda, QuantisedAttention(attention): &QuantisedAttention) -> Result<()> {
    let &Attention { query, keys, values, output, heads, key_heads, scale, causal } = attention;
    let (rows, positions, width) = (query.rows(), keys.rows(), attention.key_width());
    let [query, keys, values, output] =
        [query, keys, values, output].map(|each| Operand::f32(cuda.address(each), each.width()));
    let inputs = [query, keys, values].map(|rows| HeadRows { rows, head_stride: width });
    attend(cuda, &Flash { inputs, output, rows, positions, heads, key_heads, width, causal }, query_factor(scale))
}

/// Does what [`Flash::launch`] does, for an output in BF16 and what [`QuantisedAttention`] allows.
pub fn launch(cuda: &mut Cuda, flash: &Flash) -> Result<()> {
    attend(cuda, flash, 1.0)
}

/// The inputs are of the output's type. Times `factor`, their scores are powers of two.
fn attend(cuda: &mut Cuda, flash: &Flash, factor: f32) -> Result<()> {
    let &Flash { inputs, output, rows, positions, heads, width, .. } = flash;
    let (form, padded_rows, tiles) = (Form::of(cuda), rows.next_multiple_of(TILE), positions.div_ceil(TILE));
    // What a head takes of each part of the workspace.
    let sizes = [padded_rows * CHANNELS, 4 * padded_rows, tiles * RECORD_BYTES, LEVELS_BYTES, MOMENTS_BYTES];
    let most = WORKSPACE_BYTES / sizes.iter().sum::<usize>();
    if width > CHANNELS || most == 0 {
        return Err(Error::Unsupported(format!(
            "attention in 8 bits takes heads of up to {CHANNELS} channels and 680,000 rows, not {width} and \
             {positions}; use --attention bf16"
        )));
    }
    let blocks = rows.div_ceil(form.rows);
    let at_once = heads_at_once(heads, most, blocks, form.residents * cuda.multiprocessors);
    let [queries, query_scales, records, levels, moments] =
        [0, 1, 2, 3, 4].map(|part| cuda.workspace + (at_once * sizes[..part].iter().sum::<usize>()) as Address);
    let common = [
        ("queries", Pointer("u8", queries)),
        ("query_scales", Pointer("float", query_scales)),
        ("records", Pointer("void", records)),
        ("levels", Pointer("void", levels)),
        ("moments", Pointer("void", moments)),
        ("rows", Word(rows)),
        ("padded_rows", Word(padded_rows)),
        ("positions", Word(positions)),
        ("width", Word(width)),
        ("factor", Number(factor)),
    ];
    let rounded = ("ROUNDED", Flag(output.element == Element::Bf16));
    for first in (0..heads).step_by(at_once) {
        let heads = at_once.min(heads - first);
        let members = inputs.map(|HeadRows { rows, head_stride }| {
            let values = Pointer("const void", rows.at(0, first * head_stride).address);
            [("values", values), ("stride", Word(rows.stride)), ("head_stride", Word(head_stride))]
        });
        let reading = [rounded, ("inputs", Records(3, members.as_flattened()))];
        let pass = |blocks, threads| Grid { blocks: [blocks, heads, 3], threads, shared_bytes: 0 };
        cuda.launch(&MOMENTS, pass(SHARES, Grid::THREADS), &[&reading, &common])?;
        cuda.launch(&LEVELS, Grid::new(heads, CHANNELS), &[&[("SHARES", Constant(SHARES))], &common])?;
        cuda.launch(&QUANTISE, pass(tiles, 512), &[&reading, &common])?;
        let attending = [
            rounded,
            ("STAGES", Constant(Form::STAGES)),
            ("output", Pointer("void", output.at(0, first * width).address)),
            ("output_stride", Word(output.stride)),
        ];
        let grid = Grid { blocks: [blocks, heads, 1], threads: form.threads, shared_bytes: form.shared_bytes };
        cuda.launch(form.kernel, grid, &[&attending, &common])?;
    }
    Ok(())
}

/// How many heads to take at once, of at most `most`, so that their `blocks` blocks each fill the device's `places`
/// in the fewest waves.
fn heads_at_once(heads: usize, most: usize, blocks: usize, places: usize) -> usize {
    let waves = |heads: usize| (heads * blocks).div_ceil(places);
    (1..=most.min(heads)).rev().min_by_key(|count| heads / count * waves(*count) + waves(heads % count)).unwrap_or(1)
}
