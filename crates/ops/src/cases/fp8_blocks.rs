//! Cases of products with block-scaled FP8 weights.

use super::Size::{Real, Small};
use super::products::{experts, gated_linear, linear, shifted_linear};
use super::{Case, Rounding};
use crate::operations::{Epilogue, Linear};
use crate::{Format, ScaleBlock};

pub(super) fn add(cases: &mut Vec<Case>) {
    let usual = Format::Fp8Blocks(ScaleBlock::USUAL);
    cases.extend([
        linear(usual, [1, 133, 1168], Epilogue::Store, Small),
        linear(usual, [2, 130, 160], Epilogue::Accumulate, Small),
        linear(usual, [9, 260, 384], Epilogue::Scale(0.3), Small),
        gated_linear(usual, [1, 45, 144], Small),
        shifted_linear(usual, 1, 8),
        experts(usual, [1, 2, 3], [160, 144], 0..3, Small),
        experts(usual, [9, 2, 3], [256, 256], 1..3, Small),
        experts(usual, [60, 2, 2], [128, 256], 0..2, Small),
        decoded_linear(usual, [321, 130, 160]),
    ]);
    // Other blocks, on both sides of what each fast kernel can read.
    for ([rows, columns], width) in [([5, 7], 77), ([24, 48], 96), ([4, 16], 80), ([3, 32], 96), ([8, 128], 256)] {
        let format = Format::Fp8Blocks(ScaleBlock::new(rows, columns).expect("the sides are small"));
        cases.extend([1, 9].map(|tokens| linear(format, [tokens, 37, width], Epilogue::Store, Small)));
        cases.push(experts(format, [2, 2, 3], [width, 32], 0..3, Small));
    }
    // GLM-5's shapes.
    cases.extend([[1, 8, 8], [128, 1, 1]].map(|shape| experts(usual, shape, [6144, 2048], 0..shape[2], Real)));
    cases.extend([1, 64].map(|tokens| linear(usual, [tokens, 6144, 16_384], Epilogue::Store, Real)));
    cases.extend([5, 100].map(|tokens| linear(usual, [tokens, 576, 6144], Epilogue::Store, Real)));
}

/// With this many rows a device may decode the weights to 16 bits first.
fn decoded_linear(format: Format, [tokens, rows, columns]: [usize; 3]) -> Case {
    Case::new(format!("linear {format:?} {tokens} x [{rows}, {columns}]"), Small, Rounding::Halves, move |stage| {
        let (input, weights) = (stage.input(tokens, columns, 1.0)?, stage.weights(format, 1, rows, columns)?);
        Ok(Linear::new(input, weights, stage.output(tokens, rows)?))
    })
}
