//! Makes the queries, keys or values of attention out of a projection.

use dipper_ops::Tensor;
use dipper_ops::operations::Heads;

use super::{Context, row_of};
use crate::simd::Simd;

pub fn run<S: Simd>(context: &mut Context<S>, heads: &Heads) {
    let (store, turned) = (context.store, heads.angles.map_or(0, Tensor::width));
    let optional = [heads.norm.and_then(|norm| norm.weight), heads.angles].map(|tensor| Some(store.get(tensor?)));
    let [weight, angles] = optional.each_ref().map(|values| values.as_deref().unwrap_or_default());
    let input = &*store.get(heads.input);
    context.for_rows(
        heads.output,
        4,
        #[inline(always)]
        |row, output| heads.row(row_of(input, row, heads.input.width()), weight, row_of(angles, row, turned), output),
    );
}
