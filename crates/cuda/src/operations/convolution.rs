//! Convolutions with weights in BF16, whose patches are rounded as they are gathered.
//!
//! A second product adds what the rounding lost: the video encoder has no room for that error beside its weights'.

use dipper_ops::operations::Convolution;
use dipper_ops::{Format, Result};

use super::linear::dense;
use super::unfold;
use crate::Cuda;
use crate::blas::{Operand, Product};

pub fn applies(&Convolution { kernel, output, .. }: &Convolution) -> bool {
    kernel.weights.format == Format::Bf16 && output.rows() >= dense::FEWEST_ROWS
}

pub fn record(cuda: &mut Cuda, &Convolution { input, axes, kernel, scratch, output }: &Convolution) -> Result<()> {
    let (positions, columns) = (output.rows(), kernel.weights.columns);
    let (weights, bias) = (cuda.operand(kernel.weights)?, kernel.bias.map(|bias| cuda.address(bias)));
    let (patches, chunk) = (Operand::bf16(cuda.address(scratch), columns), 2 * scratch.size() / columns);
    let output = Operand::f32(cuda.address(output), output.width());
    (0..positions).step_by(chunk).try_for_each(|first| {
        let rows = chunk.min(positions - first);
        let product = Product::new([rows, kernel.weights.rows, columns], patches, weights, output.at(first, 0));
        unfold::gather(cuda, input, axes, first..first + rows, patches, false)?;
        cuda.multiply(Product { bias, ..product })?;
        unfold::gather(cuda, input, axes, first..first + rows, patches, true)?;
        cuda.multiply(Product { beta: 1.0, ..product })
    })
}
