//! Seeded random values and matrices, for cases and benchmarks.

use fastrand::Rng;

use crate::math::to_bf16;
use crate::{Format, Matrix, Result};

/// `count` values, uniform within ±`limit`.
pub fn random_values(count: usize, limit: f32, seed: u64) -> Vec<f32> {
    let mut random = Rng::with_seed(seed);
    (0..count).map(|_| uniform(random.u32(..), limit)).collect()
}

fn uniform(bits: u32, limit: f32) -> f32 {
    bits as i32 as f32 * (limit / i32::MAX as f32)
}

impl Matrix {
    /// A matrix that roughly keeps the size of the vectors that it multiplies. Every code of the format occurs.
    pub fn random(format: Format, rows: usize, columns: usize, seed: u64) -> Result<Self> {
        let mut random = Rng::with_seed(seed);
        let limit = (3.0 / columns as f32).sqrt();
        Self::build(format, rows, columns, |codes, scales| {
            random.fill(codes);
            random.fill(scales);
            let mut integer_scales = |levels: f32| {
                for bytes in scales.as_chunks_mut::<2>().0 {
                    *bytes = to_bf16(limit / levels * (0.5 + f32::from(bytes[0]) / 256.0)).to_le_bytes();
                }
            };
            match format {
                Format::F32 => {
                    for bytes in codes.as_chunks_mut().0 {
                        *bytes = uniform(u32::from_le_bytes(*bytes), limit).to_le_bytes();
                    }
                }
                Format::Bf16 => {
                    for bytes in codes.as_chunks_mut().0 {
                        *bytes = to_bf16(uniform(u32::from(u16::from_le_bytes(*bytes)) << 16, limit)).to_le_bytes();
                    }
                }
                Format::Int8 => {
                    codes.iter_mut().for_each(|code| *code = (*code as i8).max(-127) as u8);
                    integer_scales(127.0);
                }
                Format::Int4 => {
                    // Both signs, or the codes' mean of −½ would add up along a row.
                    integer_scales(8.0);
                    scales.as_chunks_mut::<2>().0.iter_mut().for_each(|bytes| bytes[1] |= bytes[0] << 7);
                }
                Format::Mxfp4 => {
                    let exponent = ((limit / 6.0).to_bits() >> 23) as u8;
                    scales.iter_mut().for_each(|scale| *scale = exponent + (*scale & 1));
                }
            }
        })
    }
}
