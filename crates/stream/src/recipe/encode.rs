//! Rounds rows of `f32` to a format. Each function gives their codes, and then their scales.
//!
//! Weights that return to the format that they came from are still near their old codes, so rounding to the nearest
//! would erase every update below half a step. They are dithered instead: rounded up with the probability of their
//! fraction, by a hash of their place. That keeps an update on average, and leaves unchanged weights as they were.

use dipper_ops::eight_bit::quantise_span;
use dipper_ops::math::to_bf16;
use dipper_ops::{Format, Matrix};

use crate::Result;

/// Adding this leaves the nearest integer in a float's low bits.
const ROUNDER: f32 = 12_582_912.0;

/// Values for [`Format::Int8Rotated`] are rotated already.
#[inline(always)]
pub(super) fn nearest(values: &[f32], columns: usize, format: Format) -> Result<Vec<u8>> {
    let rows = values.len() / columns;
    let mut bytes = vec![0; format.bytes(rows, columns)];
    let (codes, scales) = bytes.split_at_mut(format.code_bytes(rows, columns));
    match format {
        Format::F32 => codes.copy_from_slice(bytemuck::cast_slice(values)),
        Format::Bf16 => {
            for (code, value) in codes.as_chunks_mut().0.iter_mut().zip(values) {
                *code = to_bf16(usual_nan(*value)).to_le_bytes();
            }
        }
        _ if format.is_eight_bit() => {
            for ((row, codes), scale) in
                values.chunks(columns).zip(codes.chunks_mut(columns)).zip(scales.as_chunks_mut().0)
            {
                *scale = quantise_span(format, row, codes).to_le_bytes();
            }
        }
        _ => {
            let whole =
                Matrix::build(Format::F32, rows, columns, |to, _| to.copy_from_slice(bytemuck::cast_slice(values)));
            whole?.quantise_into(format, 1, codes, scales)?;
        }
    }
    Ok(bytes)
}

/// `place` is that of the first value in its tensor.
#[inline(always)]
pub(super) fn dithered_bf16(values: &[f32], place: usize) -> Vec<u8> {
    let mut bytes = vec![0; 2 * values.len()];
    for (index, (code, value)) in bytes.as_chunks_mut().0.iter_mut().zip(values).enumerate() {
        *code = (((usual_nan(*value).to_bits() + dither(place + index)) >> 16) as u16).to_le_bytes();
    }
    bytes
}

/// Rows from `first` on keep their `old_scales`, and so most of their codes, unless they have outgrown them.
#[inline(always)]
pub(super) fn dithered_int8(values: &[f32], first: usize, old_scales: &[f32]) -> Vec<u8> {
    let (mut bytes, columns) = (vec![0; values.len() + size_of_val(old_scales)], values.len() / old_scales.len());
    let (codes, scales) = bytes.split_at_mut(values.len());
    for (index, (row, codes)) in values.chunks(columns).zip(codes.chunks_mut(columns)).enumerate() {
        // Zero for a row of zeros, and NaN for one that is not finite.
        let mut scale = quantise_span(Format::Int8Rows, row, codes);
        if scale > 0.0 {
            scale = if scale * 127.0 <= old_scales[index] * 127.5 { old_scales[index] } else { scale };
            let (inverse, place) = (1.0 / scale, (first + index) * columns);
            for (column, (code, value)) in codes.iter_mut().zip(row).enumerate() {
                // A little short of ±½, so that the error of the product moves no code.
                let noise = (dither(place + column) as f32 - 32767.5) * (0.9999 / 65536.0);
                *code = ((value * inverse + noise).clamp(-127.0, 127.0) + ROUNDER).to_bits() as u8;
            }
        }
        scales[4 * index..][..4].copy_from_slice(&scale.to_le_bytes());
    }
    bytes
}

/// Rounding would turn some other NaNs into numbers.
#[inline(always)]
fn usual_nan(value: f32) -> f32 {
    if value.is_nan() { f32::NAN } else { value }
}

/// Sixteen evenly spread bits.
#[inline(always)]
fn dither(place: usize) -> u32 {
    let mixed = (place as u32).wrapping_mul(0x9e37_79b1);
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 16
}
