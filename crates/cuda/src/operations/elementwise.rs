//! Operations that treat each value on its own.

use dipper_ops::Result;
use dipper_ops::operations::Add;

use crate::Cuda;
use crate::kernel::Argument::{Long, Number, Read, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static ADD: Kernel = Kernel { entry: "add", sources: &[include_str!("elementwise.cu")] };

pub fn add(cuda: &mut Cuda, &Add { input, scale, target }: &Add) -> Result<()> {
    let arguments =
        [("input", Read(input)), ("target", Write(target)), ("size", Long(target.size())), ("scale", Number(scale))];
    cuda.launch(&ADD, Grid::covering(target.size()), &[&arguments])
}
