//! The ways from the residual stream into a half block and back.

use std::ops::Range;

use dipper_ops::operations::{Branch, Gates, Normalisation, Projection};
use dipper_ops::{Format, Result};

use super::{PIECE, PIECES, are_aligned, fused, library_product, project, suit};
use crate::Cuda;
use crate::blas::{Operand, Product};
use crate::kernel::Argument::{Constant, Flag, Number, Optional, Pointer, Read, Word, Words, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::operations::linear::dense::FEWEST_ROWS;
use crate::operations::product::Input;
use crate::operations::quantise::{self, QUANTISER};

/// A row must fit in a block's registers.
const WIDEST: usize = 64 * Grid::THREADS;

static ENTER: Kernel = Kernel { entry: "enter_branch", sources: &[PIECES, QUANTISER, include_str!("enter.cu")] };
static NARROW: Kernel = Kernel { entry: "narrow_rows", sources: &[PIECES, QUANTISER, include_str!("narrow.cu")] };
static LEAVE: Kernel = Kernel { entry: "leave_branch", sources: &[PIECES, include_str!("leave.cu")] };

/// Whether it serves a half that begins with these projections.
pub fn applies(cuda: &Cuda, branch: &Branch, first: &[Projection]) -> bool {
    let &Branch { hidden, norm, modulation, output, gates, scratch, .. } = branch;
    let tables = [modulation.map(|all| all.shifts), modulation.map(|all| all.scales), gates.map(|all| all.table)];
    hidden.rows() >= FEWEST_ROWS
        && hidden.width() <= WIDEST
        && suit(cuda, first)
        && suit(cuda, &[output])
        && (output.weights.format == Format::Bf16 || output.weights.columns <= WIDEST)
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

/// Normalises a chunk into the scratch, for weights in `format`.
pub fn enter(cuda: &mut Cuda, branch: &Branch, rows: Range<usize>, format: Format) -> Result<Input> {
    let (Normalisation { weight, bias, epsilon }, modulation) = (branch.norm, branch.modulation);
    let (width, output) = (branch.hidden.width(), scratch(cuda, branch));
    let run = if format == Format::Int8Rotated { 8 } else { 4 };
    let arguments = [
        ("QUANTISES", Flag(format.is_eight_bit())),
        ("RUN", Constant(run)),
        ("RUNS", Constant(width.div_ceil(run * Grid::THREADS))),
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
    cuda.launch(&ENTER, Grid::new(rows.len(), Grid::THREADS), &[&quantise::constants(format), &arguments])?;
    Ok(Input::in_room(output, rows.len(), width))
}

/// Turns rows from BF16 into 8 bits, where they lie.
fn narrow(cuda: &mut Cuda, room: Operand, rows: usize, format: Format, span: usize) -> Result<()> {
    let arguments = [
        ("RUNS", Constant(room.stride.div_ceil(PIECE * Grid::THREADS))),
        ("SPAN", Constant(if span < room.stride { span } else { 0 })),
        ("rows", Pointer("u16", room.address)),
        ("width", Word(room.stride)),
    ];
    cuda.launch(&NARROW, Grid::new(rows, Grid::THREADS), &[&quantise::constants(format), &arguments])
}

/// Projects a chunk's `result`, in 8 bits with a scale for each `span` columns, and adds it to the residual stream.
pub fn leave(cuda: &mut Cuda, branch: &Branch, rows: Range<usize>, result: Operand, span: usize) -> Result<()> {
    let (hidden, update) = (branch.hidden.slice(rows.clone()), scratch(cuda, branch));
    let (weights, input) = (branch.output.weights, Input::in_room(result, rows.len(), span));
    if weights.format.is_eight_bit() {
        narrow(cuda, result, rows.len(), weights.format, span)?;
        return fused::leave(cuda, branch, rows, input);
    }
    let Some(Gates { table, choices }) = branch.gates else {
        let (target, bias) = (cuda.address(hidden), branch.output.bias.map(|bias| cuda.address(bias)));
        let product = library_product(cuda, branch.output, input, Operand::f32(target, hidden.width()))?;
        return cuda.multiply(Product { beta: 1.0, bias, ..product });
    };
    if fused::applies(cuda, weights, rows.len()) {
        return fused::leave(cuda, branch, rows, input);
    }
    project(cuda, branch.output, input, update)?;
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
