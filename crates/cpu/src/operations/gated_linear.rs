//! The first half of a gated feed-forward block, fused.

use dipper_ops::operations::GatedLinear;

use super::Context;
use crate::product::Product;
use crate::simd::Simd;

pub fn run<S: Simd>(context: &mut Context<S>, fused: &GatedLinear) {
    // Matrices of two formats cannot share a prepared input.
    if fused.gate.format != fused.up.format {
        return fused.parts().iter().for_each(|part| context.run(part));
    }
    let store = context.store;
    let (input, mut output) = (store.get(fused.input), store.get_mut(fused.output));
    let up = Some((store.matrices(fused.up), fused.activation));
    Product { up, ..Product::new(store.matrices(fused.gate), &input) }.run_all(context, &mut output);
}
