//! Brief measurements of this machine, for `plan`.

use std::time::Instant;

use anyhow::Result;
use dipper_ops::operations::{Epilogue, Linear, Quantise};
use dipper_ops::{Backend, DeviceKind, Format, Matrix, Operation, random_values};

/// What a device does with matrices of one format.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Rates {
    /// The bytes of weights that it gets through in a second, for one token.
    pub bytes_per_second: f64,
    /// Its multiply-adds in a second, for many tokens.
    pub multiply_adds_per_second: f64,
}

const SIDE: usize = 4096;
const MANY_TOKENS: usize = 192;

/// Times the real kernels for about half a second, on more weights than any cache holds.
pub fn of_products(backend: &mut dyn Backend, format: Format) -> Result<Rates> {
    const COLD_BYTES: usize = 192 << 20;
    let bytes = format.bytes(SIDE, SIDE);
    let stacks =
        (0..COLD_BYTES.div_ceil(bytes)).map(|seed| backend.load(&[Matrix::random(format, SIDE, SIDE, seed as u64)?]));
    let stacks = stacks.collect::<dipper_ops::Result<Vec<_>>>()?;
    let (input, output) = (backend.allocate(MANY_TOKENS, SIDE)?, backend.allocate(MANY_TOKENS, SIDE)?);
    backend.write(input, &random_values(input.size(), 1.0, 0))?;
    let mut seconds_each = |tokens: usize, stacks: &[_]| {
        best_time(|| {
            stacks.iter().try_for_each(|weights| {
                backend.record(Linear::new(input.slice(0..tokens), *weights, output.slice(0..tokens)))
            })?;
            backend.finish()
        })
        .map(|seconds| seconds / stacks.len() as f64)
    };
    let rates = Rates {
        bytes_per_second: bytes as f64 / seconds_each(1, &stacks)?,
        multiply_adds_per_second: (MANY_TOKENS * SIDE * SIDE) as f64 / seconds_each(MANY_TOKENS, &stacks[..2])?,
    };
    stacks.into_iter().for_each(|weights| backend.unload(weights));
    [input, output].into_iter().for_each(|tensor| backend.free(tensor));
    Ok(rates)
}

/// The multiply-adds in a second on as many rows as a clip has, which a GPU needs to reach its full speed.
pub fn of_long_products(backend: &mut dyn Backend, format: Format) -> Result<f64> {
    let rows = if backend.device().kind == DeviceKind::Cpu { MANY_TOKENS } else { 2048 };
    let weights = backend.load(&[Matrix::random(format, SIDE, SIDE, 0)?])?;
    let (input, output) = (backend.allocate(rows, SIDE)?, backend.allocate(rows, SIDE)?);
    let (codes, scales) = (backend.allocate(rows, SIDE / 4)?, backend.allocate(rows, 1)?);
    backend.write(input, &random_values(input.size(), 1.0, 0))?;
    let quantise = Quantise { input, format, span: SIDE, codes, scales };
    let product: &[Operation] = match format.is_eight_bit() {
        true => &[quantise.into(), quantise.multiply(weights, Epilogue::Store, output).into()],
        false => &[Linear::new(input, weights, output).into()],
    };
    let seconds = best_time(|| product.iter().try_for_each(|part| backend.run(part)).and_then(|()| backend.finish()))?;
    backend.unload(weights);
    [input, output, codes, scales].into_iter().for_each(|tensor| backend.free(tensor));
    Ok((rows * SIDE * SIDE) as f64 / seconds)
}

/// The bytes a second that reach a GPU from RAM.
pub fn of_link(gpu: &mut dyn Backend) -> Result<f64> {
    let matrix = [Matrix::random(Format::Bf16, SIDE, 2 * SIDE, 0)?];
    gpu.pin(matrix[0].codes());
    let weights = gpu.load(&matrix)?;
    let seconds = best_time(|| gpu.replace(weights, &matrix).and_then(|()| gpu.finish()))?;
    gpu.unload(weights);
    Ok(weights.matrix_bytes() as f64 / seconds)
}

/// The shortest of at least two runs, and of as many as fit in a fifth of a second.
fn best_time(mut work: impl FnMut() -> dipper_ops::Result<()>) -> Result<f64> {
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.len() < 2 || started.elapsed().as_secs_f64() < 0.2 {
        let start = Instant::now();
        work()?;
        times.push(start.elapsed().as_secs_f64());
    }
    Ok(times.into_iter().fold(f64::MAX, f64::min))
}
