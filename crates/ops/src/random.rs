//! Seeded random values and matrices, for cases and benchmarks.

use fastrand::Rng;

use crate::math::to_bf16;
use crate::{Format, Matrix, Result};

/// The bytes of a matrix that one seed fills.
const PIECE_BYTES: usize = 4 << 20;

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
        let limit = (3.0 / columns as f32).sqrt();
        let fill = |random: &mut Rng, piece: &mut [u8]| fill_codes(format, limit, random, piece);
        Self::seeded(format, [rows, columns], seed, fill, |random, scales| fill_scales(format, limit, random, scales))
    }

    /// The same in BF16 with about normal values, which lose more than uniform ones when they are quantised.
    pub fn normal(rows: usize, columns: usize, seed: u64) -> Result<Self> {
        // Eight uniform bytes add up to 1,020 on average, and reach almost five deviations from that.
        let unit = (12.0 / (8.0 * 65_535.0 * columns as f32)).sqrt();
        let fill = |random: &mut Rng, piece: &mut [u8]| {
            for bytes in piece.as_chunks_mut().0 {
                let sum: i32 = random.u64(..).to_le_bytes().into_iter().map(i32::from).sum();
                *bytes = to_bf16((sum - 1020) as f32 * unit).to_le_bytes();
            }
        };
        Self::seeded(Format::Bf16, [rows, columns], seed, fill, |_, _| {})
    }

    fn seeded(
        format: Format,
        [rows, columns]: [usize; 2],
        seed: u64,
        fill_codes: impl Fn(&mut Rng, &mut [u8]) + Copy + Send,
        fill_scales: impl FnOnce(&mut Rng, &mut [u8]),
    ) -> Result<Self> {
        Self::build(format, rows, columns, |codes, scales| {
            // Benchmarks make tens of gigabytes, so all threads share a large matrix. Each piece has a seed of its own.
            let mut pieces =
                codes.chunks_mut(PIECE_BYTES).zip(0u64..).map(|(piece, index)| (piece, seed ^ (index << 40)));
            let mut random = Rng::with_seed(seed);
            pieces.next().into_iter().for_each(|(first, _)| fill_codes(&mut random, first));
            let mut others: Vec<_> = pieces.collect();
            let threads =
                if others.is_empty() { 1 } else { std::thread::available_parallelism().map_or(1, usize::from) };
            let share = others.len().div_ceil(threads).max(1);
            std::thread::scope(|scope| {
                for pieces in others.chunks_mut(share) {
                    scope.spawn(move || {
                        pieces.iter_mut().for_each(|(piece, seed)| fill_codes(&mut Rng::with_seed(*seed), piece));
                    });
                }
                fill_scales(&mut random, scales);
            });
        })
    }
}

fn fill_codes(format: Format, limit: f32, random: &mut Rng, codes: &mut [u8]) {
    random.fill(codes);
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
        Format::Int8 => codes.iter_mut().for_each(|code| *code = (*code as i8).max(-127) as u8),
        Format::Fp8Rows | Format::Fp8Blocks(_) => {
            codes.iter_mut().for_each(|code| *code -= u8::from(*code & 0x7f == 0x7f))
        }
        Format::Int4 | Format::Mxfp4 | Format::Int8Rows | Format::Int8Rotated => {}
    }
}

fn fill_scales(format: Format, limit: f32, random: &mut Rng, scales: &mut [u8]) {
    random.fill(scales);
    let mut integer_scales = |levels: f32| {
        for bytes in scales.as_chunks_mut::<2>().0 {
            *bytes = to_bf16(limit / levels * (0.5 + f32::from(bytes[0]) / 256.0)).to_le_bytes();
        }
    };
    match format {
        Format::F32 | Format::Bf16 => {}
        Format::Int8 => integer_scales(127.0),
        Format::Int4 => {
            // Both signs, or the codes' mean of −½ would add up along a row.
            integer_scales(8.0);
            scales.as_chunks_mut::<2>().0.iter_mut().for_each(|bytes| bytes[1] |= bytes[0] << 7);
        }
        Format::Int8Rows | Format::Int8Rotated | Format::Fp8Rows | Format::Fp8Blocks(_) => {
            // Uniform E4M3 codes have the mean square of values that are uniform within ±185.
            let levels = if matches!(format, Format::Int8Rows | Format::Int8Rotated) { 127.0 } else { 185.0 };
            for bytes in scales.as_chunks_mut::<4>().0 {
                *bytes = (limit / levels * (0.5 + f32::from(bytes[0]) / 256.0)).to_le_bytes();
            }
        }
        Format::Mxfp4 => {
            let exponent = ((limit / 6.0).to_bits() >> 23) as u8;
            scales.iter_mut().for_each(|scale| *scale = exponent + (*scale & 1));
        }
    }
}
