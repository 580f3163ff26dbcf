//! Matrix products with a bias.

use dipper_ops::operations::{AddBias, Affine};

use super::Context;
use crate::product::{Product, add_bias_row};
use crate::simd::Simd;

pub fn run<S: Simd>(context: &mut Context<S>, &Affine { input, weights, bias, output }: &Affine) {
    let store = context.store;
    let (input, bias, mut output) = (store.get(input), store.get(bias), store.get_mut(output));
    Product { bias: Some(&bias), ..Product::new(store.matrices(weights), &input) }.run_all(context, &mut output);
}

pub fn add_bias<S: Simd>(context: &mut Context<S>, &AddBias { bias, target }: &AddBias) {
    let bias = &*context.store.get(bias);
    context.for_rows(
        target,
        2,
        #[inline(always)]
        |_, target| add_bias_row(bias, target),
    );
}
