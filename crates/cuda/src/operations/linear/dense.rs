//! Products of many rows with weights in BF16 or F32, through cuBLASLt.

use dipper_ops::operations::{Affine, Epilogue, Linear};
use dipper_ops::{Result, Tensor, Weights};

use crate::blas::{Element, Operand, Product};
use crate::operations::round::{PIECE, Round};
use crate::{Cuda, WORKSPACE_BYTES};

/// Fewer rows are bound by reading the weights.
pub const FEWEST_ROWS: usize = 9;

/// Whether it serves a product of `input` with `weights`.
pub fn applies(input: Tensor, weights: Weights) -> bool {
    input.rows() >= FEWEST_ROWS && Element::of(weights.format).is_some() && rows_in_workspace(weights) > 0
}

fn rows_in_workspace(weights: Weights) -> usize {
    WORKSPACE_BYTES / (2 * weights.columns.next_multiple_of(PIECE))
}

pub fn record(cuda: &mut Cuda, linear: &Linear) -> Result<()> {
    multiply(cuda, linear, None)
}

pub fn affine(cuda: &mut Cuda, &Affine { input, weights, bias, output }: &Affine) -> Result<()> {
    multiply(cuda, &Linear::new(input, weights, output), Some(bias))
}

fn multiply(cuda: &mut Cuda, linear: &Linear, bias: Option<Tensor>) -> Result<()> {
    let (rows, weights) = (linear.input.rows(), cuda.operand(linear.weights)?);
    let [input, output] = [linear.input, linear.output].map(|each| Operand::f32(cuda.address(each), each.width()));
    let (alpha, beta) = match linear.epilogue {
        Epilogue::Store => (1.0, 0.0),
        Epilogue::Scale(factor) => (factor, 0.0),
        Epilogue::Accumulate => (1.0, 1.0),
    };
    let bias = bias.map(|bias| cuda.address(bias));
    let product = |count, input, output| {
        let shape = [count, linear.weights.rows, linear.weights.columns];
        Product { alpha, beta, bias, ..Product::new(shape, input, weights, output) }
    };
    if weights.element == Element::F32 {
        return cuda.multiply(product(rows, input, output));
    }
    let chunk = rows.div_ceil(rows.div_ceil(rows_in_workspace(linear.weights)));
    (0..rows).step_by(chunk).try_for_each(|first| {
        let count = chunk.min(rows - first);
        let rounded = Round::rows(input.at(first, 0), count, cuda.workspace).launch(cuda)?;
        cuda.multiply(product(count, rounded, output.at(first, 0)))
    })
}
