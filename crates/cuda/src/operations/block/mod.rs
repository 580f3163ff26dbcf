//! The two halves of a transformer block with weights in BF16 or 8 bits.
//!
//! The residual stream stays in f32. All else is in BF16, so the scratch holds twice the rows that it was sized for.
//! Rows that meet 8-bit weights take the room that they would have in BF16: see [`Input::in_room`].
//! Each half is a few products, with one pass over the rows between any two. On Hopper and in 8 bits, most of those
//! passes are part of the products: see [`fused`].

mod branch;
pub mod feed_forward;
mod fused;
pub mod self_attention;
#[cfg(test)]
mod tests;

use dipper_ops::operations::{Epilogue, Projection};
use dipper_ops::{Format, Result, Tensor};

use super::product::{self, Input};
use super::round::PIECE;
use crate::Cuda;
use crate::blas::{Operand, Product};

const PIECES: &str = include_str!("../pieces.cuh");

/// Whether each tensor that there is starts at a multiple of 16 bytes.
fn are_aligned(tensors: impl IntoIterator<Item = Option<Tensor>>) -> bool {
    tensors.into_iter().flatten().all(|tensor| tensor.range().start.is_multiple_of(4))
}

/// Whether projections share a format that the device has here, and are in whole pieces of 16 bytes.
fn suit(cuda: &Cuda, projections: &[Projection]) -> bool {
    let format = projections[0].weights.format;
    (format == Format::Bf16 || cuda.description.eight_bit_formats.contains(&format))
        && projections.iter().all(|&Projection { weights, bias }| {
            weights.format == format
                && weights.rows.is_multiple_of(PIECE)
                && format.code_bytes(1, weights.columns).is_multiple_of(16)
                && are_aligned([bias])
        })
}

/// cuBLASLt's product with a projection's weights in BF16.
fn library_product(
    cuda: &mut Cuda,
    Projection { weights, .. }: Projection,
    input: Input,
    output: Operand,
) -> Result<Product> {
    let values = Operand::bf16(input.values, input.stride / 2);
    Ok(Product::new([input.rows, weights.rows, weights.columns], values, cuda.operand(weights)?, output))
}

/// Stores the product with a projection's weights. Its bias is left to the next pass.
fn project(cuda: &mut Cuda, projection: Projection, input: Input, output: Operand) -> Result<()> {
    if projection.weights.format.is_eight_bit() {
        return product::store(cuda, input, projection.weights, Epilogue::Store, output);
    }
    let product = library_product(cuda, projection, input, output)?;
    cuda.multiply(product)
}
