//! Runs the chosen experts, and adds their results up.

use dipper_ops::operations::{Combine, Experts};

use super::{Context, row_of};
use crate::product::Product;
use crate::simd::Simd;

pub fn run<S: Simd>(context: &mut Context<S>, experts: &Experts) {
    let store = context.store;
    let (input, choices) = (store.get(experts.input), store.get::<u32>(experts.choices));
    let (mut inner, mut output) = (store.get_mut(experts.scratch), store.get_mut(experts.output));
    let expert_of = |pair: usize| (choices[pair] as usize).wrapping_sub(experts.first);
    let (up, repeats) = (Some((store.matrices(experts.up), experts.activation)), experts.choices.width());
    Product { up, repeats, ..Product::new(store.matrices(experts.gate), &input) }.run(context, &mut inner, expert_of);
    Product::new(store.matrices(experts.down), &inner).run(context, &mut output, expert_of);
}

pub fn combine<S: Simd>(context: &mut Context<S>, &Combine { results, weights, output }: &Combine) {
    let (chosen, results, weights) = (weights.width(), &*context.store.get(results), &*context.store.get(weights));
    context.for_rows(
        output,
        2 * chosen,
        #[inline(always)]
        |row, output| {
            Combine::row(row_of(results, row, chosen * output.len()), row_of(weights, row, chosen), output);
        },
    );
}
