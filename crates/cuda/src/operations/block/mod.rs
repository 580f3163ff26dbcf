//! The two halves of a transformer block with weights in BF16.
//!
//! The residual stream stays in f32. All else is in BF16, so the scratch holds twice the rows that it was sized for.
//! Each half is a few products, with one pass over the rows between any two. On Hopper, most of those passes
//! are part of the products: see [`fused`].

mod branch;
pub mod feed_forward;
mod fused;
pub mod self_attention;

use dipper_ops::operations::Projection;
use dipper_ops::{Format, Result, Tensor};

use super::round::PIECE;
use crate::Cuda;
use crate::blas::{Operand, Product};

const PIECES: &str = include_str!("../pieces.cuh");

/// Whether each tensor that there is starts at a multiple of 16 bytes.
fn are_aligned(tensors: impl IntoIterator<Item = Option<Tensor>>) -> bool {
    tensors.into_iter().flatten().all(|tensor| tensor.range().start.is_multiple_of(4))
}

/// Whether a projection is in BF16, and in whole pieces.
fn suits(Projection { weights, bias }: Projection) -> bool {
    weights.format == Format::Bf16
        && weights.rows.is_multiple_of(PIECE)
        && weights.columns.is_multiple_of(PIECE)
        && are_aligned([bias])
}

/// The product of `rows` rows with a projection's weights. Its bias is left to the next pass.
fn product(cuda: &mut Cuda, projection: Projection, rows: usize, input: Operand, output: Operand) -> Result<Product> {
    let weights = projection.weights;
    Ok(Product::new([rows, weights.rows, weights.columns], input, cuda.operand(weights)?, output))
}

fn project(cuda: &mut Cuda, projection: Projection, rows: usize, input: Operand, output: Operand) -> Result<()> {
    let product = product(cuda, projection, rows, input, output)?;
    cuda.multiply(product)
}
