//! The ways from the residual stream into a half block and back.

use std::ops::Range;

use dipper_ops::Result;
use dipper_ops::operations::{Branch, Gates, Normalisation};

use super::{PIECE, PIECES, are_aligned, fused, product, project, suits};
use crate::Cuda;
use crate::blas::{Operand, Product};
use crate::kernel::Argument::{Constant, Number, Optional, Pointer, Read, Word, Words, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::operations::linear::dense::FEWEST_ROWS;

/// A row must fit in a block's registers.
const WIDEST: usize = 64 * Grid::THREADS;

static ENTER: Kernel = Kernel { entry: "enter_branch", sources: &[PIECES, include_str!("enter.cu")] };
static LEAVE: Kernel = Kernel { entry: "leave_branch", sources: &[PIECES, include_str!("leave.cu")] };

pub fn applies(&Branch { hidden, norm, modulation, output, gates, scratch, .. }: &Branch) -> bool {
    let tables = [modulation.map(|all| all.shifts), modulation.map(|all| all.scales), gates.map(|all| all.table)];
    hidden.rows() >= FEWEST_ROWS
        && hidden.width() <= WIDEST
        && suits(output)
        && are_aligned([Some(hidden), Some(scratch), Some(norm.weight), norm.bias])
        && are_aligned(tables)
}

/// The rows of each chunk.
pub fn chunks(branch: &Branch) -> impl Iterator<Item = Range<usize>> + use<> {
    let (rows, size) = (branch.hidden.rows(), 2 * branch.scratch.rows());
    (0..rows).step_by(size).map(move |first| first..rows.min(first + size))
}

fn scratch(cuda: &Cuda, branch: &Branch) -> Operand {
    Operand::bf16(cuda.address(branch.scratch), branch.hidden.width())
}

/// Normalises a chunk into the scratch.
pub fn enter(cuda: &mut Cuda, branch: &Branch, rows: Range<usize>) -> Result<Operand> {
    let (Normalisation { weight, bias, epsilon }, modulation) = (branch.norm, branch.modulation);
    let (width, output) = (branch.hidden.width(), scratch(cuda, branch));
    let arguments = [
        ("QUADS", Constant(width.div_ceil(4 * Grid::THREADS))),
        ("input", Read(branch.hidden.slice(rows.clone()))),
        ("weight", Read(weight)),
        ("bias", Optional(bias)),
        ("choices", Words(modulation.map(|all| all.choices.slice(rows.clone())))),
        ("shifts", Optional(modulation.map(|all| all.shifts))),
        ("scales", Optional(modulation.map(|all| all.scales))),
        ("output", Pointer("u16", output.address)),
        ("width", Word(width)),
        ("epsilon", Number(epsilon)),
    ];
    cuda.launch(&ENTER, Grid::new(rows.len(), Grid::THREADS), &[&arguments]).map(|()| output)
}

/// Projects a chunk's `result` and adds it to the residual stream.
pub fn leave(cuda: &mut Cuda, branch: &Branch, rows: Range<usize>, result: Operand) -> Result<()> {
    let (hidden, update) = (branch.hidden.slice(rows.clone()), scratch(cuda, branch));
    let Some(Gates { table, choices }) = branch.gates else {
        let (target, bias) = (cuda.address(hidden), branch.output.bias.map(|bias| cuda.address(bias)));
        let product = product(cuda, branch.output, rows.len(), result, Operand::f32(target, hidden.width()))?;
        return cuda.multiply(Product { beta: 1.0, bias, ..product });
    };
    if fused::applies(cuda, rows.len()) {
        return fused::leave(cuda, branch, Gates { table, choices }, rows, result);
    }
    project(cuda, branch.output, rows.len(), result, update)?;
    let arguments = [
        ("update", Pointer("const u16", update.address)),
        ("bias", Optional(branch.output.bias)),
        ("gates", Read(table)),
        ("choices", Words(choices.map(|choices| choices.slice(rows)))),
        ("hidden", Write(hidden)),
        ("width", Word(hidden.width())),
        ("pieces", Word(hidden.size() / PIECE)),
    ];
    cuda.launch(&LEAVE, Grid::covering(hidden.size() / PIECE), &[&arguments])
}
