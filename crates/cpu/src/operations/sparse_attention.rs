//! Attention over selected positions.

use dipper_ops::operations::{Gather, SparseAttention};

use super::{Context, row_of};
use crate::simd::Simd;

/// Takes one row at a time, so that its entries are still in the caches when they are attended to.
pub fn run<S: Simd>(context: &mut Context<S>, attention: &SparseAttention) {
    let scratch = attention.scratch.view(attention.positions.width(), attention.entries.width());
    SparseAttention { scratch, ..*attention }.parts().for_each(|part| context.run(&part));
}

pub fn gather<S: Simd>(context: &mut Context<S>, gather: &Gather) {
    let ([rows, chosen], [count, width]) = (gather.positions.shape(), gather.source.shape());
    let (source, positions) = (&*context.store.get(gather.source), &*context.store.get::<u32>(gather.positions));
    context.for_rows(
        gather.output.view(chosen * rows, width),
        8,
        #[inline(always)]
        |index, output| {
            let position = positions[index % rows * chosen + index / rows] as usize;
            output.copy_from_slice(row_of(source, position.min(count - 1), width));
        },
    );
}
