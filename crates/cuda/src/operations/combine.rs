//! Adds up the results of each row's experts.

use dipper_ops::Result;
use dipper_ops::operations::Combine;

use super::rows::pack;
use crate::Cuda;
use crate::kernel::Argument::{Constant, Long, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

/// Few, so that even one row spreads over many multiprocessors.
const THREADS: usize = 64;

static COMBINE: Kernel = Kernel { entry: "combine", sources: &[include_str!("combine.cu")] };

pub fn record(cuda: &mut Cuda, &Combine { results, weights, output }: &Combine) -> Result<()> {
    let pack = pack(cuda, [results, output], &[output.width()]);
    let arguments = [
        ("PACK", Constant(pack)),
        ("results", Read(results)),
        ("weights", Read(weights)),
        ("output", Write(output)),
        ("size", Long(output.size())),
        ("width", Word(output.width())),
        ("chosen", Word(weights.width())),
    ];
    cuda.launch(&COMBINE, Grid::new(output.size().div_ceil(pack * THREADS), THREADS), &[&arguments])
}
