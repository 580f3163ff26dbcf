//! Reads the formats that are stored row by row as floats.

use dipper_ops::math::LANES;
use dipper_ops::{Format, Matrix, ScaleBlock};

use crate::memory::prefetch;
use crate::simd::{FP8_FACTOR, Simd};

/// How far ahead of the kernel weights are fetched, in bytes.
const AHEAD: usize = 2048;

/// Whether a matrix is stored as whole steps of 32 columns, one row after another.
pub fn has_steps(matrix: &Matrix) -> bool {
    let is_by_rows = match matrix.format() {
        Format::Fp8Blocks(block) => block.columns() >= LANES && block.columns().is_power_of_two(),
        format => matches!(format, Format::F32 | Format::Bf16 | Format::Mxfp4),
    };
    is_by_rows && matrix.columns().is_multiple_of(LANES)
}

/// Weights as rows of steps, each with one column for every lane of a dot product.
pub trait Steps: Copy {
    /// One of a whole matrix's rows, which have so many `steps`.
    fn row(self, row: usize, steps: usize) -> Self;

    /// A step of such a row.
    fn load<S: Simd>(self, simd: S, step: usize) -> [S::Vector; 2];

    /// Asks for what comes some way after `step`.
    fn prefetch(self, step: usize);
}

/// Evaluates `$body` with `$steps` bound to the [`Steps`] of a matrix that [`has_steps`].
macro_rules! with_steps {
    ($matrix:expr, $steps:ident => $body:expr) => {
        match $matrix.format() {
            dipper_ops::Format::F32 => {
                let $steps = $crate::product::float::F32($matrix.codes().as_chunks().0);
                $body
            }
            dipper_ops::Format::Bf16 => {
                let $steps = $crate::product::float::Bf16($matrix.codes().as_chunks().0);
                $body
            }
            dipper_ops::Format::Fp8Blocks(block) => {
                let $steps = $crate::product::float::Fp8::new($matrix, block);
                $body
            }
            _ => {
                let $steps = $crate::product::float::Mxfp4($matrix.codes().as_chunks().0, $matrix.scales());
                $body
            }
        }
    };
}
pub(super) use with_steps;

#[derive(Clone, Copy)]
pub struct F32<'a>(pub &'a [[u8; 4 * LANES]]);

impl Steps for F32<'_> {
    #[inline(always)]
    fn row(self, row: usize, steps: usize) -> Self {
        Self(&self.0[row * steps..][..steps])
    }

    #[inline(always)]
    fn load<S: Simd>(self, simd: S, step: usize) -> [S::Vector; 2] {
        let [low, high] = bytemuck::cast(self.0[step]);
        [simd.load(&low), simd.load(&high)]
    }

    #[inline(always)]
    fn prefetch(self, step: usize) {
        prefetch(&self.0[step], AHEAD);
    }
}

#[derive(Clone, Copy)]
pub struct Bf16<'a>(pub &'a [[u8; 2 * LANES]]);

impl Steps for Bf16<'_> {
    #[inline(always)]
    fn row(self, row: usize, steps: usize) -> Self {
        Self(&self.0[row * steps..][..steps])
    }

    #[inline(always)]
    fn load<S: Simd>(self, simd: S, step: usize) -> [S::Vector; 2] {
        let halves = self.0[step].as_chunks().0;
        [simd.load_bf16(&halves[0]), simd.load_bf16(&halves[1])]
    }

    #[inline(always)]
    fn prefetch(self, step: usize) {
        prefetch(&self.0[step], AHEAD);
    }
}

/// Codes and exponents. A step is a group.
#[derive(Clone, Copy)]
pub struct Mxfp4<'a>(pub &'a [[u8; LANES / 2]], pub &'a [u8]);

impl Steps for Mxfp4<'_> {
    #[inline(always)]
    fn row(self, row: usize, steps: usize) -> Self {
        Self(&self.0[row * steps..][..steps], &self.1[row * steps..][..steps])
    }

    #[inline(always)]
    fn load<S: Simd>(self, simd: S, step: usize) -> [S::Vector; 2] {
        let (halves, scale) = (self.0[step].as_chunks().0, simd.splat(f32::from_bits(u32::from(self.1[step]) << 23)));
        [simd.mul(simd.load_mxfp4(&halves[0]), scale), simd.mul(simd.load_mxfp4(&halves[1]), scale)]
    }

    #[inline(always)]
    fn prefetch(self, step: usize) {
        prefetch(&self.0[step], AHEAD);
    }
}

#[derive(Clone, Copy)]
pub struct Fp8<'a> {
    codes: &'a [[u8; LANES]],
    scales: &'a [[u8; 4]],
    block_rows: usize,
    /// The logarithm of the steps in a block.
    shift: u32,
}

impl<'a> Fp8<'a> {
    pub fn new(matrix: &'a Matrix, block: ScaleBlock) -> Self {
        let (codes, scales) = (matrix.codes().as_chunks().0, matrix.scales().as_chunks().0);
        Self { codes, scales, block_rows: block.rows(), shift: (block.columns() / LANES).ilog2() }
    }
}

impl Steps for Fp8<'_> {
    #[inline(always)]
    fn row(self, row: usize, steps: usize) -> Self {
        let first_scale = row / self.block_rows * (((steps - 1) >> self.shift) + 1);
        Self { codes: &self.codes[row * steps..][..steps], scales: &self.scales[first_scale..], ..self }
    }

    #[inline(always)]
    fn load<S: Simd>(self, simd: S, step: usize) -> [S::Vector; 2] {
        let scale = simd.splat(f32::from_le_bytes(self.scales[step >> self.shift]) * FP8_FACTOR);
        let halves = self.codes[step].as_chunks().0;
        [simd.mul(simd.load_fp8(&halves[0]), scale), simd.mul(simd.load_fp8(&halves[1]), scale)]
    }

    #[inline(always)]
    fn prefetch(self, step: usize) {
        prefetch(&self.codes[step], AHEAD);
    }
}
