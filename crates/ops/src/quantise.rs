//! Rounds weights to BF16 and to the formats that Dipper quantises to.

use std::sync::Mutex;

use crate::eight_bit::quantise_row;
use crate::math::{ROUNDER, from_bf16, to_bf16};
use crate::{Error, Format, GROUP, Matrix, PANEL, Result};

type Group = [f32; GROUP];

impl Matrix {
    /// Quantises into new memory on `threads` threads. The result depends on neither the threads nor the processor.
    pub fn quantise(&self, format: Format, threads: usize) -> Result<Self> {
        let mut outcome = Ok(());
        let matrix = Self::build(format, self.rows(), self.columns(), |codes, scales| {
            outcome = self.quantise_into(format, threads, codes, scales);
        });
        outcome.and(matrix)
    }

    /// Quantises into zeroed `codes` and `scales` of the format's sizes.
    pub fn quantise_into(&self, format: Format, threads: usize, codes: &mut [u8], scales: &mut [u8]) -> Result<()> {
        let columns = self.columns();
        if (self.format(), format) == (Format::F32, Format::Bf16) {
            for (code, value) in codes.as_chunks_mut().0.iter_mut().zip(self.codes().as_chunks().0) {
                let value = f32::from_le_bytes(*value);
                // Rounding would turn some NaNs into numbers.
                *code = to_bf16(if value.is_nan() { f32::NAN } else { value }).to_le_bytes();
            }
            return Ok(());
        }
        if matches!(format, Format::F32 | Format::Bf16 | Format::Mxfp4 | Format::Fp8Blocks(_))
            || !columns.is_multiple_of(format.column_step())
        {
            return Err(Error::Arguments(format!("{columns} columns cannot be quantised to {format:?}")));
        }
        let codes = codes.chunks_mut(format.code_bytes(PANEL, columns));
        let panels = Mutex::new(codes.zip(scales.chunks_mut(format.scale_bytes(PANEL, columns))).enumerate());
        let next = || panels.lock().expect("no thread panics while it takes a panel").next();
        let work = || {
            let mut row = vec![0.0; columns];
            while let Some((panel, (codes, scales))) = next() {
                #[cfg(target_arch = "x86_64")]
                if is_x86_feature_detected!("avx2") {
                    // SAFETY: the processor has AVX2.
                    unsafe { quantise_panel_avx2(self, format, panel, &mut row, codes, scales) };
                    continue;
                }
                quantise_panel(self, format, panel, &mut row, codes, scales);
            }
        };
        // A thread is worth starting for about a quarter of a million weights.
        let threads = threads.min((self.rows() * columns) >> 18);
        std::thread::scope(|scope| {
            for _ in 1..threads {
                scope.spawn(work);
            }
            work();
        });
        Ok(())
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn quantise_panel_avx2(
    source: &Matrix,
    to: Format,
    panel: usize,
    row: &mut [f32],
    codes: &mut [u8],
    scales: &mut [u8],
) {
    quantise_panel(source, to, panel, row, codes, scales);
}

#[inline(always)]
fn quantise_panel(source: &Matrix, to: Format, panel: usize, row: &mut [f32], codes: &mut [u8], scales: &mut [u8]) {
    if to.is_eight_bit() {
        for (lane, (codes, bytes)) in codes.chunks_mut(row.len()).zip(scales.as_chunks_mut().0).enumerate() {
            let mut scale = [0.0];
            source.decode_row(panel * PANEL + lane, row);
            quantise_row(to, row.len(), row, codes, &mut scale);
            *bytes = scale[0].to_le_bytes();
        }
        return;
    }
    let (words, scales) = (codes.as_chunks_mut::<4>().0, scales.as_chunks_mut::<2>().0);
    for lane in 0..PANEL.min(source.rows() - panel * PANEL) {
        source.decode_row(panel * PANEL + lane, row);
        for (index, group) in row.as_chunks::<GROUP>().0.iter().enumerate() {
            let mut put = |scale: u16, bytes: &[u8]| {
                scales[index * PANEL + lane] = scale.to_le_bytes();
                for (word, code) in bytes.as_chunks().0.iter().enumerate() {
                    words[(index * (bytes.len() / 4) + word) * PANEL + lane] = *code;
                }
            };
            if to == Format::Int8 {
                let scale = int8_scale(group);
                put(scale, &integers(group, scale, -127.0, 127.0));
            } else {
                let scale = int4_scale(group);
                let codes = integers(group, scale, -8.0, 7.0);
                let mut pairs = [0; GROUP / 2];
                for (pair, codes) in pairs.iter_mut().zip(codes.as_chunks::<2>().0) {
                    *pair = codes[0].wrapping_add(8) | codes[1].wrapping_add(8) << 4;
                }
                put(scale, &pairs);
            }
        }
    }
}

/// The bytes of `group / scale`, rounded and clamped.
#[inline(always)]
fn integers(group: &Group, scale: u16, lowest: f32, highest: f32) -> [u8; GROUP] {
    let inverse = if from_bf16(scale).is_normal() { 1.0 / from_bf16(scale) } else { 0.0 };
    let mut codes = [0; GROUP];
    for (code, value) in codes.iter_mut().zip(group) {
        *code = ((value * inverse).clamp(lowest, highest) + ROUNDER).to_bits() as u8;
    }
    codes
}

/// The value of largest magnitude, with its sign. NaN counts as the largest, so that it reaches the scale.
#[inline(always)]
fn extreme(group: &Group) -> f32 {
    f32::from_bits(group.iter().fold(0, |most, value| value.to_bits().rotate_left(1).max(most)).rotate_right(1))
}

/// The smallest BF16 scale that clips nothing.
#[inline(always)]
fn int8_scale(group: &Group) -> u16 {
    (extreme(group).abs() / 127.0).to_bits().div_ceil(1 << 16) as u16
}

/// Tries a few places for the extreme value around the code −8, fits each a scale by least squares, and takes the best.
#[inline(always)]
fn int4_scale(group: &Group) -> u16 {
    let extreme = extreme(group);
    if !extreme.is_normal() {
        return to_bf16(extreme);
    }
    // The trials run side by side, which makes them one vector.
    const PLACES: [f32; 8] = [-6.8, -7.2, -7.5, -7.8, -8.1, -8.4, -8.8, -9.3];
    let (mut correlations, mut energies) = ([0.0f32; 8], [0.0f32; 8]);
    let inverse = 1.0 / extreme;
    for value in group {
        let share = value * inverse;
        for trial in 0..PLACES.len() {
            let code = (share * PLACES[trial]).clamp(-8.0, 7.0) + ROUNDER - ROUNDER;
            correlations[trial] += code * share;
            energies[trial] += code * code;
        }
    }
    let explained: [f32; 8] = std::array::from_fn(|trial| correlations[trial] * correlations[trial] / energies[trial]);
    let best = (1..PLACES.len()).fold(0, |best, trial| if explained[trial] > explained[best] { trial } else { best });
    to_bf16(extreme * correlations[best] / energies[best])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(matrix: &Matrix) -> Vec<f32> {
        let mut values = vec![0.0; matrix.rows() * matrix.columns()];
        values.chunks_mut(matrix.columns()).enumerate().for_each(|(row, values)| matrix.decode_row(row, values));
        values
    }

    #[test]
    fn errors_are_those_of_the_bit_width() {
        let source = Matrix::random(Format::F32, 37, 512, 1).unwrap();
        let truth = values(&source);
        // Uniform values on n levels have a relative error of 1/n.
        // Rotated, they are about normal, and reach three deviations in place of √3.
        let eight_bit = [(Format::Int8Rows, 1.0 / 250.0), (Format::Int8Rotated, 1.0 / 125.0), (Format::Fp8Rows, 0.028)];
        for (format, bound) in [(Format::Int8, 1.0 / 250.0), (Format::Int4, 1.0 / 16.0)].into_iter().chain(eight_bit) {
            let rounded = values(&source.quantise(format, 1).unwrap());
            let error: f32 = truth.iter().zip(&rounded).map(|(truth, rounded)| (truth - rounded).powi(2)).sum();
            let relative = (error / truth.iter().map(|value| value * value).sum::<f32>()).sqrt();
            assert!(relative < bound, "{format:?}: {relative}");
        }
    }

    #[test]
    fn bf16_takes_the_nearest_value_and_keeps_every_nan() {
        let words = [0x3f80_8000u32, 0x3f81_8000, 0xbf80_8001, 0x7fff_ffff, 0x7f80_0001];
        let source = Matrix::build(Format::F32, 1, 5, |codes, _| codes.copy_from_slice(bytemuck::cast_slice(&words)));
        let rounded = values(&source.unwrap().quantise(Format::Bf16, 1).unwrap());
        assert_eq!(rounded[..3], [1.0, 1.015625, -1.0078125]);
        assert!(rounded[3].is_nan() && rounded[4].is_nan());
    }

    #[test]
    fn threads_change_no_byte() {
        let source = Matrix::random(Format::Bf16, 1000, 1024, 2).unwrap();
        for format in [Format::Int4, Format::Int8Rotated] {
            let [one, three] = [1, 3].map(|threads| source.quantise(format, threads).unwrap());
            assert!(one.codes() == three.codes() && one.scales() == three.scales());
        }
    }

    #[test]
    fn zeros_stay_zeros_and_nan_is_not_hidden() {
        let source =
            Matrix::build(Format::F32, 2, 32, |codes, _| codes[128..132].copy_from_slice(&f32::NAN.to_le_bytes()));
        for format in [Format::Int8, Format::Int4, Format::Int8Rows, Format::Fp8Rows] {
            let rounded = values(&source.as_ref().unwrap().quantise(format, 1).unwrap());
            assert!(rounded[..32].iter().all(|value| *value == 0.0) && rounded[32].is_nan());
        }
    }
}
