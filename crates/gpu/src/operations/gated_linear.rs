//! The first half of a gated feed-forward block: two products, of which the second ends in the activation.

use dipper_ops::Result;
use dipper_ops::operations::{GatedLinear, Projection};

use super::elementwise::Update;
use super::linear::multiply;
use crate::Gpu;

pub fn record(gpu: &mut Gpu, gated: &GatedLinear, exact: bool) -> Result<()> {
    let [gate, up] = [gated.gate, gated.up].map(|weights| Projection { weights, bias: None });
    multiply(gpu, [gated.input, gated.output], gate, Update::Store, exact)?;
    multiply(gpu, [gated.input, gated.output], up, Update::Activate(gated.activation), exact)
}
