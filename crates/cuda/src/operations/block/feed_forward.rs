//! The feed-forward half.

use dipper_ops::Result;
use dipper_ops::operations::{Expansion, FeedForward, Function, Projection};

use super::{PIECE, PIECES, are_aligned, branch, fused, project};
use crate::Cuda;
use crate::blas::Operand;
use crate::kernel::Argument::{Constant, Flag, Optional, Pointer, Word};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::operations::product::Input;

static ACTIVATE: Kernel = Kernel { entry: "activate_expansion", sources: &[PIECES, include_str!("expand.cu")] };

/// The projection that is activated, its function, and the one that it is then multiplied by.
fn layers(expansion: Expansion) -> (Projection, Function, Option<Projection>) {
    match expansion {
        Expansion::Gated { gate, up } => (gate, Function::Silu, Some(up)),
        Expansion::Plain(projection, function) => (projection, function, None),
    }
}

pub fn applies(cuda: &Cuda, half: &FeedForward) -> bool {
    let (first, _, up) = layers(half.expansion);
    branch::applies(cuda, &half.branch, &[first, up.unwrap_or(first)]) && are_aligned(half.scratch.map(Some))
}

pub fn record(cuda: &mut Cuda, half: &FeedForward) -> Result<()> {
    let rooms = half.scratch.map(|room| Operand::bf16(cuda.address(room), half.inner_width()));
    branch::chunks(&half.branch).try_for_each(|rows| {
        let input = branch::enter(cuda, &half.branch, rows.clone(), layers(half.expansion).0.weights.format)?;
        match half.expansion {
            Expansion::Gated { gate, up } if fused::applies(cuda, gate.weights, rows.len()) => {
                fused::expand(cuda, [gate, up], input, rooms[0])?;
            }
            expansion => expand(cuda, expansion, input, rooms)?,
        }
        branch::leave(cuda, &half.branch, rows, rooms[0], half.span())
    })
}

/// Leaves a chunk's inner channels in the first room.
fn expand(cuda: &mut Cuda, expansion: Expansion, input: Input, rooms: [Operand; 2]) -> Result<()> {
    let ((first, function, up), pieces) = (layers(expansion), input.rows * rooms[0].stride / PIECE);
    project(cuda, first, input, rooms[0])?;
    up.map_or(Ok(()), |up| project(cuda, up, input, rooms[1]))?;
    let arguments = [
        ("FUNCTION", Constant(function as usize)),
        ("GATED", Flag(up.is_some())),
        ("target", Pointer("u16", rooms[0].address)),
        ("up", Pointer("const u16", rooms[1].address)),
        ("bias", Optional(first.bias)),
        ("up_bias", Optional(up.and_then(|up| up.bias))),
        ("width", Word(rooms[0].stride)),
        ("pieces", Word(pieces)),
    ];
    cuda.launch(&ACTIVATE, Grid::covering(pieces), &[&arguments])
}
