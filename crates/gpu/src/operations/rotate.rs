//! Rotary position embedding.

use dipper_ops::Result;
use dipper_ops::operations::Rotate;

use crate::Gpu;
use crate::kernel::Argument::{Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static KERNEL: Kernel = Kernel { entry: "rotate", sources: &[include_str!("rotate.wgsl")] };

pub fn record(gpu: &mut Gpu, rotate: &Rotate) -> Result<()> {
    for batch in gpu.batches(rotate.target.rows(), usize::MAX, &[rotate.angles, rotate.target]) {
        let heads = batch.of(rotate.target);
        let arguments = [
            ("angles", Read(batch.of(rotate.angles))),
            ("heads", Write(heads)),
            ("pairs", Word(heads.size() / 2)),
            ("width", Word(heads.width())),
            ("head_width", Word(rotate.angles.width())),
        ];
        gpu.launch(&KERNEL, Grid::covering(heads.size() / 2), &[&arguments])?;
    }
    Ok(())
}
