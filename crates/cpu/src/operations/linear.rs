//! A product with one matrix.

use dipper_ops::operations::Linear;

use super::Context;
use crate::product::Product;
use crate::simd::Simd;

pub fn run<S: Simd>(context: &mut Context<S>, &Linear { input, weights, epilogue, output }: &Linear) {
    let store = context.store;
    let (input, mut output) = (store.get(input), store.get_mut(output));
    Product { epilogue, ..Product::new(store.matrices(weights), &input) }.run_all(context, &mut output);
}
