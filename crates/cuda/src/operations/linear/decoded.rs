//! Products of hundreds of rows with quantised weights, which are decoded to BF16 in the workspace for cuBLASLt.
//!
//! MXFP4 loses nothing by it. An integer or FP8 times its scale is rounded, by at most 2⁻⁸ of its size, as the inputs are.

use std::ops::Range;

use dipper_ops::operations::{Epilogue, Linear};
use dipper_ops::{Format, GROUP, Result, Weights};

use crate::blas::{Operand, Product};
use crate::driver::Address;
use crate::kernel::Argument::{Constant, Pointer, Stack, Word};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::operations::round::Round;
use crate::operations::tiles::CODES;
use crate::{Cuda, WORKSPACE_BYTES};

/// With fewer, writing the decoded weights and reading them back costs more than the faster product gains.
const FEWEST_ROWS: usize = 321;
/// Longer sums are taken in parts, so that the workspace has room for thousands of inputs and of rows of weights.
const MOST_COLUMNS: usize = 8192;

static DECODE: Kernel = Kernel { entry: "decode_weights", sources: &[CODES, include_str!("decoded.cu")] };

/// Whether it serves a product. Sums of a single group are not worth rounding the weights for.
pub fn applies(linear: &Linear) -> bool {
    let Weights { format, columns, .. } = linear.weights;
    let has_groups = match format {
        Format::Fp8Blocks(block) => columns.is_multiple_of(GROUP) && block.columns().is_multiple_of(GROUP),
        _ => format.is_grouped(),
    };
    linear.input.rows() >= FEWEST_ROWS && has_groups && columns > GROUP
}

/// Cuts `0..size` into even parts of at most about `most`, which start where the library's tiles do.
fn parts(size: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    const TILE: usize = 256;
    let length = size.div_ceil(size.div_ceil(most / TILE * TILE)).next_multiple_of(TILE);
    (0..size).step_by(length).map(move |start| start..size.min(start + length))
}

pub fn record(cuda: &mut Cuda, linear: &Linear) -> Result<()> {
    let [input, output] = [linear.input, linear.output].map(|each| Operand::f32(cuda.address(each), each.width()));
    let alpha = if let Epilogue::Scale(factor) = linear.epilogue { factor } else { 1.0 };
    for columns in parts(linear.weights.columns, MOST_COLUMNS) {
        let beta = f32::from(columns.start > 0 || linear.epilogue == Epilogue::Accumulate);
        let room = WORKSPACE_BYTES / (2 * columns.len());
        for tokens in parts(linear.input.rows(), room / 2) {
            let round = Round::rows(input.at(tokens.start, columns.start), tokens.len(), cuda.workspace);
            let rounded = Round { shape: [tokens.len(), 1, columns.len()], ..round }.launch(cuda)?;
            for rows in parts(linear.weights.rows, room - tokens.len()) {
                let decoded = decode(cuda, linear.weights, &rows, &columns, rounded.at(tokens.len(), 0).address)?;
                let shape = [tokens.len(), rows.len(), columns.len()];
                let product = Product::new(shape, rounded, decoded, output.at(tokens.start, rows.start));
                cuda.multiply(Product { alpha, beta, ..product })?;
            }
        }
    }
    Ok(())
}

fn decode(
    cuda: &mut Cuda,
    weights: Weights,
    rows: &Range<usize>,
    columns: &Range<usize>,
    output: Address,
) -> Result<Operand> {
    const GROUPS: usize = 8;
    let groups = columns.len() / GROUP;
    let arguments = [
        ("GROUPS", Constant(GROUPS)),
        ("weights", Stack(weights)),
        ("output", Pointer("u16", output)),
        ("first_row", Word(rows.start)),
        ("rows", Word(rows.len())),
        ("first_group", Word(columns.start / GROUP)),
        ("groups", Word(groups)),
    ];
    let blocks = rows.len().div_ceil(Grid::THREADS / 4) * groups.div_ceil(GROUPS);
    cuda.launch(&DECODE, Grid::new(blocks, Grid::THREADS), &[&arguments])?;
    Ok(Operand::bf16(output, columns.len()))
}
