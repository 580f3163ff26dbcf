//! The product of activations and weights in 8-bit integers. Every kernel gives the reference's very bits.

use std::sync::Arc;

use dipper_ops::Result;
use dipper_ops::operations::QuantisedLinear;

use super::elementwise::{UPDATE, Update};
use super::fused_product::FusedProduct;
use super::linear::DECODING_COST;
use super::quantise::check_format;
use crate::Gpu;
use crate::kernel::Argument::{Read, ReadWords, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::weights::DECODING;

static PLAIN: Kernel =
    Kernel { entry: "quantised_linear", sources: &[DECODING, UPDATE, include_str!("quantised_linear.wgsl")] };

pub fn record(gpu: &mut Gpu, linear: &QuantisedLinear, plain: bool) -> Result<()> {
    let QuantisedLinear { codes, scales, span, weights, epilogue, output } = *linear;
    check_format(weights.format)?;
    let product = FusedProduct::from(linear);
    if !plain && product.suits(gpu) {
        return product.record(gpu);
    }
    for batch in gpu.batches(codes.rows(), usize::MAX, &[codes, output]) {
        let vectors = batch.rows.len();
        let arguments = [
            ("input", ReadWords(batch.of(codes))),
            ("vector_scales", Read(batch.of(scales))),
            ("output", Write(batch.of(output))),
            ("vectors", Word(vectors)),
            ("span", Word(span)),
            ("output_width", Word(output.width())),
        ];
        for piece in &Arc::clone(&gpu.stacks[weights.id]).pieces {
            let sums = vectors * piece.rows.len();
            let grid = Grid::covering(sums).costing(vectors, DECODING_COST * sums * weights.columns);
            gpu.launch(&PLAIN, grid, &[&arguments, &piece.arguments(weights), &Update::from(epilogue).arguments()])?;
        }
    }
    Ok(())
}
