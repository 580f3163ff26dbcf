//! A small product for each head.

use dipper_ops::Result;
use dipper_ops::operations::{HeadLinear, Linear};

use super::{linear, vector};
use crate::Cuda;

pub fn record(cuda: &mut Cuda, head_linear: &HeadLinear, exact: bool) -> Result<()> {
    if !exact && vector::applies_to_heads(cuda, head_linear) {
        return vector::head_linear(cuda, head_linear);
    }
    if !exact && linear::heads::applies(cuda, head_linear) {
        return linear::heads::record(cuda, head_linear);
    }
    linear::plain::record(cuda, &Linear::new(head_linear.input, head_linear.weights, head_linear.output))
}
