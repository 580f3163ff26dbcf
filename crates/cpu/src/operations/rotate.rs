//! Rotary position embedding.

use dipper_ops::operations::Rotate;

use super::{Context, row_of};
use crate::simd::Simd;

pub fn run<S: Simd>(context: &mut Context<S>, &Rotate { angles, target }: &Rotate) {
    let (width, angles) = (angles.width(), &*context.store.get(angles));
    context.for_rows(
        target,
        2,
        #[inline(always)]
        |row, heads| Rotate::row(row_of(angles, row, width), heads),
    );
}
