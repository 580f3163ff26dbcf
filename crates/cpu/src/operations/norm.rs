//! RMS normalisation.

use dipper_ops::operations::Norm;

use super::{Context, row_of};
use crate::simd::Simd;

pub fn run<S: Simd>(context: &mut Context<S>, &Norm { input, weight, epsilon, output }: &Norm) {
    let (input, weight) = (&*context.store.get(input), &*context.store.get(weight));
    context.for_rows(
        output,
        3,
        #[inline(always)]
        |row, output| Norm::row(row_of(input, row, output.len()), weight, epsilon, output),
    );
}
