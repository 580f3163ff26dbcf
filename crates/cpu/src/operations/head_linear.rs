//! A small product for each head.

use dipper_ops::Weights;
use dipper_ops::operations::HeadLinear;

use super::Context;
use crate::product::Product;
use crate::simd::Simd;

pub fn run<S: Simd>(context: &mut Context<S>, linear: &HeadLinear) {
    let (store, Weights { count, rows, columns, .. }) = (context.store, linear.weights);
    let (input, mut output) = (store.get(linear.input), store.get_mut(linear.output));
    let (input_stride, output_stride) = (columns + linear.carried(), rows + linear.carried());
    let product = Product { input_stride, output_stride, ..Product::new(store.matrices(linear.weights), &input) };
    product.run(context, &mut output, |head| head % count);
    for (input, output) in input.chunks(input_stride).zip(output.chunks_mut(output_stride)) {
        output[rows..].copy_from_slice(&input[columns..]);
    }
}
