//! Rotary position embedding.

use dipper_ops::Result;
use dipper_ops::operations::Rotate;

use super::rows::pack;
use crate::Cuda;
use crate::kernel::Argument::{Constant, Long, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static ROTATE: Kernel = Kernel { entry: "rotate", sources: &[include_str!("rotate.cu")] };

pub fn record(cuda: &mut Cuda, &Rotate { angles, head_width, first, interleaved, target }: &Rotate) -> Result<()> {
    let pairs = angles.width() / 2;
    let all_pairs = target.size() / head_width * pairs;
    let pack = if interleaved { 1 } else { pack(cuda, [angles, target], &[pairs, head_width, first]) };
    let arguments = [
        ("PACK", Constant(pack)),
        ("angles", Read(angles)),
        ("target", Write(target)),
        ("all_pairs", Long(all_pairs)),
        ("row_pairs", Word(target.width() / head_width * pairs)),
        ("head_pairs", Word(pairs)),
        ("head_width", Word(head_width)),
        ("first", Word(first)),
        ("interleaved", Word(interleaved.into())),
    ];
    cuda.launch(&ROTATE, Grid::covering(all_pairs / pack), &[&arguments])
}
