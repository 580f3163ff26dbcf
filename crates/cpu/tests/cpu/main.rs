//! Checks the CPU back end against the references, on every instruction set that this processor has.

mod eight_bits;
mod extremes;
mod huge;
mod memory;
mod table;
mod video;

use dipper_ops::{Arithmetic, Backend, Format, Matrix, Options, Tensor, Weights, random_values};

fn options(arithmetic: Arithmetic) -> Options {
    Options { arithmetic, ..Options::default() }
}

fn random_tensor(backend: &mut dyn Backend, rows: usize, width: usize) -> Tensor {
    let tensor = backend.allocate(rows, width).unwrap();
    backend.write(tensor, &random_values(rows * width, 1.0, tensor.buffer() as u64)).unwrap();
    tensor
}

fn random_stack(backend: &mut dyn Backend, format: Format, [count, rows, columns]: [usize; 3]) -> Weights {
    let matrix = |seed| Matrix::random(format, rows, columns, seed as u64).unwrap();
    backend.load(&(0..count).map(matrix).collect::<Vec<_>>()).unwrap()
}
