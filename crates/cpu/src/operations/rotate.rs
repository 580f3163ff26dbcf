//! Rotary position embedding.

use dipper_ops::operations::Rotate;

use super::{Context, row_of};
use crate::simd::Simd;

pub fn run<S: Simd>(context: &mut Context<S>, rotate: &Rotate) {
    let (width, angles) = (rotate.angles.width(), &*context.store.get(rotate.angles));
    context.for_rows(
        rotate.target,
        2,
        #[inline(always)]
        |row, heads| rotate.row(row_of(angles, row, width), heads),
    );
}
