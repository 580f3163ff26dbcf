//! The first half of a gated feed-forward block: two products, of which the second ends in the activation.

use dipper_ops::Result;
use dipper_ops::operations::GatedLinear;

use super::elementwise::Update;
use super::linear::multiply;
use crate::Gpu;

pub fn record(gpu: &mut Gpu, gated: &GatedLinear, exact: bool) -> Result<()> {
    multiply(gpu, [gated.input, gated.output], gated.gate, Update::Store, exact)?;
    multiply(gpu, [gated.input, gated.output], gated.up, Update::Activate(gated.activation), exact)
}
