//! Times a product with two sets of kernels.

use std::time::Instant;

use dipper_ops::operations::{Epilogue, Linear, QuantisedLinear};
use dipper_ops::{Backend, Format, Matrix, Operation, Result};

use super::Extras;
use crate::Gpu;

/// The products between two waits, which cost a good part of one.
const CALLS: usize = 2;
/// Whose turn it is. The first two compile what is missing, and the order evens out a clock that is rising.
const TURNS: [usize; 8] = [0, 1, 0, 1, 1, 0, 0, 1];

/// The least seconds that each of the contenders takes for a product of zeros.
pub fn race(gpu: &mut Gpu, format: Format, contenders: [Extras; 2], shape: [usize; 3]) -> Result<[f64; 2]> {
    let [vectors, rows, columns] = shape;
    let weights = gpu.load(&[Matrix::build(format, rows, columns, |_, _| {})?])?;
    let (input, output) = (gpu.allocate(vectors, columns)?, gpu.allocate(vectors, rows)?);
    let product: Operation = if format.is_eight_bit() {
        let (codes, scales) = (input.view(vectors, columns / 4), input.view(vectors, 1));
        QuantisedLinear { codes, scales, span: columns, weights, epilogue: Epilogue::Store, output }.into()
    } else {
        Linear::new(input, weights, output).into()
    };
    let mut least = [f64::INFINITY; 2];
    for turn in TURNS {
        gpu.limits.extras = contenders[turn];
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| gpu.run(&product))?;
        gpu.finish()?;
        least[turn] = least[turn].min(start.elapsed().as_secs_f64() / CALLS as f64);
    }
    gpu.free(input);
    gpu.free(output);
    gpu.unload(weights);
    Ok(least)
}
