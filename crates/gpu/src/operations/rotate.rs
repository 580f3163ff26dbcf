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
        let pairs = heads.size() / rotate.head_width * (rotate.angles.width() / 2);
        let arguments = [
            ("angles", Read(batch.of(rotate.angles))),
            ("heads", Write(heads)),
            ("pairs", Word(pairs)),
            ("width", Word(heads.width())),
            ("head_width", Word(rotate.head_width)),
            ("head_pairs", Word(rotate.angles.width() / 2)),
            ("first_channel", Word(rotate.first)),
            ("interleaved", Word(rotate.interleaved.into())),
        ];
        gpu.launch(&KERNEL, Grid::covering(pairs), &[&arguments])?;
    }
    Ok(())
}
