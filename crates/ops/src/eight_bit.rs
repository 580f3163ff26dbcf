//! The arithmetic of [`Format::EIGHT_BIT`], which weights and activations share.
//!
//! Like [`math`](crate::math), it is defined to the bit, has no branch in its loops and is always inlined.

use crate::Format;
use crate::math::ROUNDER;

/// The columns that [`Format::Int8Rotated`] rotates together.
pub const ROTATED: usize = 256;

/// Spans whose values all lie below this, 2⁻¹⁰⁰, count as zeros, so that no device needs subnormal numbers.
const NEGLIGIBLE: f32 = f32::from_bits(27 << 23);
/// The largest E4M3 value.
const E4M3_LARGEST: f32 = 448.0;

/// Multiplies each run of [`ROTATED`] values by ConvRot's matrix (arXiv:2512.03673), which is its own inverse.
///
/// That is the fourth Kronecker power of the regular Hadamard matrix `[1 1 1 −1; 1 1 −1 1; 1 −1 1 1; −1 1 1 1] / 2`.
#[inline(always)]
pub fn rotate(values: &mut [f32]) {
    let (runs, rest) = values.as_chunks_mut::<ROTATED>();
    assert!(rest.is_empty());
    for run in runs {
        butterflies::<1>(run);
        butterflies::<4>(run);
        butterflies::<16>(run);
        butterflies::<64>(run);
        run.iter_mut().for_each(|value| *value *= 1.0 / 16.0);
    }
}

#[inline(always)]
fn butterflies<const STRIDE: usize>(run: &mut [f32; ROTATED]) {
    for [a, b, c, d] in run.as_chunks_mut::<STRIDE>().0.as_chunks_mut::<4>().0 {
        for at in 0..STRIDE {
            let (sums, differences) = ([a[at] + b[at], c[at] + d[at]], [a[at] - b[at], c[at] - d[at]]);
            (a[at], b[at]) = (sums[0] + differences[1], sums[0] - differences[1]);
            (c[at], d[at]) = (sums[1] + differences[0], sums[1] - differences[0]);
        }
    }
}

/// Widens an E4M3 value, of the kind that has no infinity and one NaN of each sign.
#[inline(always)]
pub fn from_e4m3(code: u8) -> f32 {
    let magnitude = u32::from(code & 0x7f);
    let value = if magnitude < 8 { magnitude as f32 / 512.0 } else { f32::from_bits((magnitude + (120 << 3)) << 20) };
    f32::from_bits(if magnitude == 0x7f { f32::NAN } else { value }.to_bits() | u32::from(code & 0x80) << 24)
}

/// Rounds a finite value to the nearest E4M3, ties to even. Those beyond ±448 become ±448.
#[inline(always)]
pub fn to_e4m3(value: f32) -> u8 {
    let magnitude = value.abs().min(E4M3_LARGEST);
    let bits = magnitude.to_bits();
    let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub(120 << 3);
    let subnormal = (magnitude * 512.0 + ROUNDER).to_bits();
    (if magnitude < 1.0 / 64.0 { subnormal } else { normal }) as u8 | (value.to_bits() >> 24) as u8 & 0x80
}

/// Rounds `values`, which are rotated already if the format asks for it, to `codes` and returns their scale.
///
/// An infinity or a NaN makes the scale NaN, so that it is not hidden.
#[inline(always)]
pub fn quantise_span(format: Format, values: &[f32], codes: &mut [u8]) -> f32 {
    assert_eq!(values.len(), codes.len());
    let largest = f32::from_bits(values.iter().fold(0, |most, value| value.abs().to_bits().max(most)));
    if !(NEGLIGIBLE..=f32::MAX).contains(&largest) {
        codes.fill(0);
        return if largest.is_finite() { 0.0 } else { f32::from_bits(0x7fc0_0000) };
    }
    let scale = largest * if format == Format::Fp8Rows { 1.0 / E4M3_LARGEST } else { 1.0 / 127.0 };
    let (inverse, pairs) = (1.0 / scale, codes.iter_mut().zip(values));
    if format == Format::Fp8Rows {
        for (code, value) in pairs {
            *code = to_e4m3(value * inverse);
        }
    } else {
        for (code, value) in pairs {
            *code = (value * inverse + ROUNDER).to_bits() as u8;
        }
    }
    scale
}

/// Rotates a row if the format asks for it, and gives each `span` of its values codes and a scale.
#[inline(always)]
pub fn quantise_row(format: Format, span: usize, row: &mut [f32], codes: &mut [u8], scales: &mut [f32]) {
    if format == Format::Int8Rotated {
        rotate(row);
    }
    for ((values, codes), scale) in row.chunks(span).zip(codes.chunks_mut(span)).zip(scales) {
        *scale = quantise_span(format, values, codes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rotation_is_the_kronecker_power_of_the_regular_matrix() {
        const H4: [[f32; 4]; 4] = [[1., 1., 1., -1.], [1., 1., -1., 1.], [1., -1., 1., 1.], [-1., 1., 1., 1.]];
        for row in 0..ROTATED {
            let mut values: [f32; ROTATED] = std::array::from_fn(|column| f32::from(column == row));
            rotate(&mut values);
            let entry =
                |column: usize| (0..4).map(|at| H4[row >> (2 * at) & 3][column >> (2 * at) & 3] / 2.0).product();
            assert_eq!(values, std::array::from_fn::<f32, ROTATED, _>(entry));
        }
    }

    #[test]
    fn e4m3_takes_the_nearest_code_with_ties_to_even() {
        assert_eq!([0x01, 0x08, 0x38, 0x7e, 0xbc].map(from_e4m3), [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -1.5]);
        assert!(from_e4m3(0x7f).is_nan() && from_e4m3(0xff).is_nan());
        for code in (0..0x7e).chain(0x80..0xfe) {
            let middle = (from_e4m3(code) + from_e4m3(code + 1)) / 2.0;
            let around = [from_e4m3(code), middle * 0.9999, middle, middle * 1.0001];
            assert_eq!(around.map(to_e4m3), [code, code, code + code % 2, code + 1]);
        }
        assert_eq!([448.0, 1e30, -470.0].map(to_e4m3), [0x7e, 0x7e, 0xfe]);
    }

    #[test]
    fn a_span_reaches_the_largest_code_and_hides_no_nan() {
        let rounded = |format, values: [f32; 4]| {
            let mut codes = [9; 4];
            (quantise_span(format, &values, &mut codes), codes)
        };
        assert_eq!(rounded(Format::Int8Rows, [-127.0, 0.5, 1.5, 2.5]), (1.0, [0x81, 0, 2, 2]));
        assert_eq!(rounded(Format::Fp8Rows, [-896.0, 2.0, 3.0, 0.0]).1, [0xfe, 0x38, 0x3c, 0]);
        for format in Format::EIGHT_BIT {
            assert_eq!(rounded(format, [0.0, -0.0, 1e-40, 1e-31]), (0.0, [0; 4]));
            assert!([f32::NAN, f32::NEG_INFINITY].iter().all(|bad| rounded(format, [1.0, *bad, 0.0, 2.0]).0.is_nan()));
        }
    }
}
