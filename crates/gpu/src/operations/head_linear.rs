//! A small product for each head.

use dipper_ops::operations::HeadLinear;
use dipper_ops::{Result, Tensor};

use super::elementwise::Update;
use super::linear::{Product, Selection};
use crate::Gpu;
use crate::kernel::Argument::{ReadWords, Word, WriteWords};
use crate::kernel::Kernel;
use crate::launch::Grid;

static CARRY: Kernel = Kernel { entry: "carry", sources: &[include_str!("head_linear.wgsl")] };

pub fn record(gpu: &mut Gpu, heads: &HeadLinear, exact: bool) -> Result<()> {
    let (weights, carried) = (heads.weights, heads.carried());
    let by_head = |tensor: Tensor| tensor.view(tensor.rows() * weights.count, tensor.width() / weights.count);
    for batch in gpu.batches(heads.input.rows(), usize::MAX, &[heads.input, heads.output]) {
        let (input, output) = (by_head(batch.of(heads.input)), by_head(batch.of(heads.output)));
        Product { input, weights, selection: Selection::InTurn, bias: None, update: Update::Store, output }
            .record(gpu, exact)?;
        let arguments = [
            ("input", ReadWords(input)),
            ("output", WriteWords(output)),
            ("heads", Word(input.rows())),
            ("input_width", Word(input.width())),
            ("output_width", Word(output.width())),
            ("carried", Word(carried)),
        ];
        gpu.launch(&CARRY, Grid::covering(input.rows() * carried), &[&arguments])?;
    }
    Ok(())
}
