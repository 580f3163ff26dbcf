//! Copies selected rows.

use dipper_ops::Result;
use dipper_ops::operations::Gather;

use crate::Cuda;
use crate::kernel::Argument::{Read, Word, Words, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static KERNEL: Kernel = Kernel { entry: "gather", sources: &[include_str!("gather.cu")] };

pub fn record(cuda: &mut Cuda, &Gather { source, positions, output }: &Gather) -> Result<()> {
    let arguments = [
        ("source", Read(source)),
        ("positions", Words(Some(positions))),
        ("output", Write(output)),
        ("rows", Word(positions.rows())),
        ("chosen", Word(positions.width())),
        ("width", Word(source.width())),
        ("last", Word(source.rows() - 1)),
    ];
    cuda.launch(&KERNEL, Grid::new(positions.size(), 128), &[&arguments])
}
