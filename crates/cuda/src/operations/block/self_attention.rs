//! The attention half.

use std::ops::Range;

use dipper_ops::operations::{Qkv, SelfAttention};
use dipper_ops::{Format, Operation, Result, Tensor};

use super::{PIECE, PIECES, are_aligned, branch, fused, project};
use crate::Cuda;
use crate::blas::Operand;
use crate::kernel::Argument::{Constant, Number, Optional, Pointer, Word};
use crate::kernel::{Kernel, Named};
use crate::launch::Grid;
use crate::operations::flash::{self, Flash, HeadRows};
use crate::operations::product::Input;
use crate::operations::{self, attention, quantised_attention};

static HEADS: Kernel = Kernel { entry: "make_heads", sources: &[PIECES, include_str!("heads.cu")] };

pub fn applies(cuda: &Cuda, half: &SelfAttention) -> bool {
    keeps_f32(half) || takes_bf16(cuda, half)
}

/// Weights in F32 ask for f32 arithmetic in attention too, which its part alone would not know.
fn keeps_f32(half: &SelfAttention) -> bool {
    half.branch.output.weights.format == Format::F32
}

fn takes_bf16(cuda: &Cuda, half: &SelfAttention) -> bool {
    branch::applies(cuda, &half.branch, half.qkv.projections())
        && half.head_width.is_multiple_of(PIECE)
        && half.head_width <= flash::WIDEST_HEAD
        && half.head_width <= 32 * run(half)
        && run(half) > 1
        && are_aligned(half.heads.map(Some))
        && are_aligned([Some(half.scratch), half.angles, gain(half, 0), gain(half, 1)])
}

/// The pairs of a head's channels that turn.
pub(super) fn pairs(half: &SelfAttention) -> usize {
    half.angles.map_or(0, |angles| angles.width() / 2)
}

/// The channels of a head that one lane takes.
fn run(half: &SelfAttention) -> usize {
    1 << (pairs(half) | PIECE).trailing_zeros()
}

fn gain(half: &SelfAttention, part: usize) -> Option<Tensor> {
    half.head_norms.and_then(|norms| norms[part].weight)
}

/// The heads of the queries, and those of the keys.
pub(super) fn head_counts(half: &SelfAttention) -> [usize; 2] {
    [0, 1].map(|part| half.heads[part].width() / half.head_width)
}

pub fn record(cuda: &mut Cuda, half: &SelfAttention) -> Result<()> {
    if keeps_f32(half) {
        return half.parts().iter().try_for_each(|part| record_in_f32(cuda, part));
    }
    let (rows, width, [heads, key_heads]) = (half.branch.hidden.rows(), half.head_width, head_counts(half));
    let rooms = half.heads.map(|room| Operand::bf16(cuda.address(room), room.width()));
    let mut inputs = rooms.map(|rows| HeadRows { rows, head_stride: width });
    let weights = half.qkv.projections()[0].weights;
    for chunk in branch::chunks(&half.branch) {
        let input = branch::enter(cuda, &half.branch, chunk.clone(), weights.format)?;
        let targets = inputs.map(|all| HeadRows { rows: all.rows.at(chunk.start, 0), ..all });
        if fused::applies(cuda, weights, chunk.len()) && fused::makes_heads(half) {
            fused::make_heads(cuda, half, chunk, input, targets)?;
            continue;
        }
        let sources = project_heads(cuda, half, input, targets)?;
        let is_whole = chunk.len() == rows;
        if is_whole {
            inputs = sources;
        }
        make_heads(cuda, half, chunk, sources, if is_whole { sources } else { targets })?;
    }

    // The queries fill only the first half of their room.
    let output = rooms[0].at(rows, 0);
    let flash = Flash { inputs, output, rows, positions: rows, heads, key_heads, width, causal: half.causal };
    if half.quantises_attention {
        cuda.time_apart("quantised_attention", "self_attention", |cuda| quantised_attention::launch(cuda, &flash))?;
    } else {
        cuda.time_apart("attention", "self_attention", |cuda| flash.launch(cuda))?;
    }
    branch::chunks(&half.branch).try_for_each(|chunk| {
        let result = output.at(chunk.start, 0);
        branch::leave(cuda, &half.branch, chunk, result, result.stride)
    })
}

fn record_in_f32(cuda: &mut Cuda, operation: &Operation) -> Result<()> {
    match (operation, operations::parts_instead(cuda, operation)) {
        (Operation::Attention(part), _) => {
            cuda.time_apart("attention", "self_attention", |cuda| attention::record(cuda, part, true))
        }
        (Operation::QuantisedAttention(part), None) => {
            cuda.time_apart("quantised_attention", "self_attention", |cuda| quantised_attention::record(cuda, part))
        }
        (_, Some(parts)) => parts.iter().try_for_each(|part| record_in_f32(cuda, part)),
        (_, None) => operations::record(cuda, operation),
    }
}

/// Projects a chunk, straight into `targets` if the projections are apart, and says where its heads lie.
fn project_heads(cuda: &mut Cuda, half: &SelfAttention, input: Input, targets: [HeadRows; 3]) -> Result<[HeadRows; 3]> {
    match half.qkv {
        Qkv::Apart(projections) => {
            (0..3).try_for_each(|part| project(cuda, projections[part], input, targets[part].rows))?;
            Ok(targets)
        }
        Qkv::Interleaved(projection) => {
            let (room, width) = (Operand::bf16(cuda.address(half.scratch), projection.weights.rows), half.head_width);
            project(cuda, projection, input, room)?;
            Ok([0, 1, 2].map(|part| HeadRows { rows: room.at(0, part * width), head_stride: 3 * width }))
        }
    }
}

/// What both kernels that make heads read. A bias lies like its projection's outputs.
pub(super) fn head_arguments(
    cuda: &Cuda,
    half: &SelfAttention,
    rows: Range<usize>,
    targets: [HeadRows; 3],
) -> [Named<'static>; 17] {
    let bias = |part: usize| {
        let (bias, first) = match half.qkv {
            Qkv::Apart(projections) => (projections[part].bias, 0),
            Qkv::Interleaved(projection) => (projection.bias, part * half.head_width),
        };
        Pointer("const float", bias.map_or(0, |bias| cuda.address(bias) + 4 * first as u64))
    };
    let epsilon = |part: usize| Number(half.head_norms.map_or(0.0, |norms| norms[part].epsilon));
    let [heads, key_heads] = head_counts(half);
    [
        ("query_target", Pointer("u16", targets[0].rows.address)),
        ("key_target", Pointer("u16", targets[1].rows.address)),
        ("value_target", Pointer("u16", targets[2].rows.address)),
        ("query_bias", bias(0)),
        ("key_bias", bias(1)),
        ("value_bias", bias(2)),
        ("query_gain", Optional(gain(half, 0))),
        ("key_gain", Optional(gain(half, 1))),
        ("angles", Optional(half.angles.map(|angles| angles.slice(rows)))),
        ("query_epsilon", epsilon(0)),
        ("key_epsilon", epsilon(1)),
        ("is_normalised", Word(half.head_norms.is_some().into())),
        ("query_factor", Number(flash::query_factor(half.scale()))),
        ("inverse_width", Number(1.0 / half.head_width as f32)),
        ("heads", Word(heads)),
        ("key_heads", Word(key_heads)),
        ("target_stride", Word(targets[0].head_stride)),
    ]
}

/// Adds the biases, and normalises and turns the queries and keys.
fn make_heads(
    cuda: &mut Cuda,
    half: &SelfAttention,
    rows: Range<usize>,
    sources: [HeadRows; 3],
    targets: [HeadRows; 3],
) -> Result<()> {
    let is_biased = half.qkv.projections().iter().any(|projection| projection.bias.is_some());
    let parts = if is_biased || sources[2].rows.address != targets[2].rows.address { 3 } else { 2 };
    let arguments = [
        ("RUN", Constant(run(half))),
        ("LANES", Constant((half.head_width / run(half)).next_power_of_two())),
        ("query_source", Pointer("const u16", sources[0].rows.address)),
        ("key_source", Pointer("const u16", sources[1].rows.address)),
        ("value_source", Pointer("const u16", sources[2].rows.address)),
        ("source_stride", Word(sources[0].head_stride)),
        ("width", Word(half.head_width)),
        ("pairs", Word(pairs(half))),
    ];
    let grid = Grid { blocks: [rows.len(), parts, 1], threads: 128, shared_bytes: 0 };
    let shared = head_arguments(cuda, half, rows, targets);
    cuda.launch(&HEADS, grid, &[&arguments, &shared])
}
