//! A small product for each head.

use dipper_ops::Result;
use dipper_ops::operations::{HeadLinear, Linear};

use super::linear;
use crate::Cuda;

pub fn record(cuda: &mut Cuda, head_linear: &HeadLinear, exact: bool) -> Result<()> {
    let _ = exact;
    linear::plain::record(cuda, &Linear::new(head_linear.input, head_linear.weights, head_linear.output))
}
