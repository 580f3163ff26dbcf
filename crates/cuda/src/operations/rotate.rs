//! Rotary position embedding.

use dipper_ops::Result;
use dipper_ops::operations::Rotate;

use super::rows::pack;
use crate::Cuda;
use crate::kernel::Argument::{Constant, Long, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static ROTATE: Kernel = Kernel { entry: "rotate", sources: &[include_str!("rotate.cu")] };

pub fn record(cuda: &mut Cuda, &Rotate { angles, target }: &Rotate) -> Result<()> {
    let pairs = angles.width() / 2;
    let pack = pack(cuda, [angles, target], &[pairs]);
    let arguments = [
        ("PACK", Constant(pack)),
        ("angles", Read(angles)),
        ("target", Write(target)),
        ("all_pairs", Long(target.size() / 2)),
        ("row_pairs", Word(target.width() / 2)),
        ("head_pairs", Word(pairs)),
    ];
    cuda.launch(&ROTATE, Grid::covering(target.size() / 2 / pack), &[&arguments])
}
