//! Matrix products with a bias.

use dipper_ops::Result;
use dipper_ops::operations::{AddBias, Affine, Projection};

use super::elementwise::Update;
use super::linear::multiply;
use crate::Gpu;
use crate::kernel::Argument::{Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static ADD_BIAS: Kernel = Kernel { entry: "add_bias", sources: &[include_str!("add_bias.wgsl")] };

pub fn record(gpu: &mut Gpu, affine: &Affine, exact: bool) -> Result<()> {
    let projection = Projection { weights: affine.weights, bias: Some(affine.bias) };
    multiply(gpu, [affine.input, affine.output], projection, Update::Store, exact)
}

pub fn add_bias(gpu: &mut Gpu, add: &AddBias) -> Result<()> {
    for batch in gpu.batches(add.target.rows(), usize::MAX, &[add.target]) {
        let output = batch.of(add.target);
        let arguments = [
            ("bias", Read(add.bias)),
            ("output", Write(output)),
            ("count", Word(output.size())),
            ("width", Word(output.width())),
        ];
        gpu.launch(&ADD_BIAS, Grid::covering(output.size()), &[&arguments])?;
    }
    Ok(())
}
