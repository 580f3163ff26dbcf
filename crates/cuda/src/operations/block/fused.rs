//! The halves' products, with the pass that would follow each done in its registers.

use std::ops::Range;

use dipper_ops::operations::{Branch, Projection, SelfAttention};
use dipper_ops::{Result, Weights};

use super::PIECE;
use super::self_attention::{head_arguments, pairs};
use crate::Cuda;
use crate::blas::Operand;
use crate::kernel::Argument::{Constant, Optional, Pointer, Word, Words, Write};
use crate::operations::flash::HeadRows;
use crate::operations::product::{Form, Input, Needs, PANEL_ROWS, form};

/// Up to this many rows in BF16 fill only one of Hopper's tiles, and cuBLASLt has smaller ones.
const FEW_ROWS: usize = 128;

static EXPAND: Form = form!("expand_product", "fused_expand.cu", Needs::Pairs);
static HEADS: Form = form!("heads_product", "fused_heads.cu", Needs::Panels);
static LEAVE: Form = form!("leave_product", "fused_leave.cu", Needs::Nothing);

/// Whether a chunk of so many rows takes them for these weights.
pub fn applies(cuda: &Cuda, weights: Weights, rows: usize) -> bool {
    weights.format.is_eight_bit() || (cuda.architecture.is_hopper() && rows > FEW_ROWS)
}

/// Whether heads and projections end where panels do, and each lane holds both channels of its pairs.
pub fn makes_heads(half: &SelfAttention) -> bool {
    [64, 128].contains(&half.head_width)
        && pairs(half).is_multiple_of(PIECE)
        && half.heads.iter().all(|heads| heads.width().is_multiple_of(PANEL_ROWS))
}

/// `output = silu(gate) ⊙ up`
pub fn expand(cuda: &mut Cuda, [gate, up]: [Projection; 2], input: Input, output: Operand) -> Result<()> {
    let arguments = [
        ("gate_bias", Optional(gate.bias)),
        ("up_bias", Optional(up.bias)),
        ("output", Pointer("u16", output.address)),
        ("width", Word(output.stride)),
    ];
    EXPAND.launch(cuda, input, &[gate.weights, up.weights], [&arguments, &[]])
}

/// Makes a chunk's queries, keys and values.
pub fn make_heads(
    cuda: &mut Cuda,
    half: &SelfAttention,
    rows: Range<usize>,
    input: Input,
    targets: [HeadRows; 3],
) -> Result<()> {
    let layers = half.qkv.projections();
    let weights = [0, 1, 2].map(|part| layers[part % layers.len()].weights);
    let arguments = [
        ("WIDTH", Constant(half.head_width)),
        ("PAIRS", Constant(pairs(half))),
        ("is_interleaved", Word((layers.len() == 1).into())),
    ];
    let shared = head_arguments(cuda, half, rows, targets);
    HEADS.launch(cuda, input, &weights[..layers.len()], [&arguments, &shared])
}

/// Projects a chunk's `result` and adds it to the residual stream.
pub fn leave(cuda: &mut Cuda, branch: &Branch, rows: Range<usize>, result: Input) -> Result<()> {
    let arguments = [
        ("bias", Optional(branch.output.bias)),
        ("gates", Optional(branch.gates.map(|gates| gates.table))),
        ("choices", Words(branch.gates.and_then(|gates| gates.choices).map(|choices| choices.slice(rows.clone())))),
        ("hidden", Write(branch.hidden.slice(rows))),
        ("width", Word(branch.hidden.width())),
    ];
    LEAVE.launch(cuda, result, &[branch.output.weights], [&arguments, &[]])
}
