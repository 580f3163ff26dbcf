//! Turns a file's numbers into `f32`.

use dipper_checkpoint::{Checkpoint, Dtype, Extent, TensorInfo};
use dipper_ops::eight_bit::{self, ROTATED, from_e4m3};
use dipper_ops::math::from_bf16;

use super::row_length;
use crate::Result;

/// Reads a whole tensor of floats, or of the integers that some trainers write alpha in.
pub fn read_floats(file: &Checkpoint, tensor: &TensorInfo) -> Result<Vec<f32>> {
    read_values(file, tensor, 0, tensor.shape.iter().product())
}

/// The same for `count` values from `first` on.
pub(crate) fn read_values(file: &Checkpoint, tensor: &TensorInfo, first: usize, count: usize) -> Result<Vec<f32>> {
    use Dtype::{BF16, F8_E4M3, F8_E5M2, F16, F32, F64, I32, I64};
    if ![F64, F32, BF16, F16, F8_E4M3, F8_E5M2, I64, I32].contains(&tensor.dtype) {
        return Err(file.refuse(format!("a tensor of {} stands where floats are expected", tensor.dtype)).into());
    }
    let (mut bytes, mut values) = (Vec::new(), vec![0.0; count]);
    read_bytes(file, tensor, first, count, &mut bytes)?;
    widen(tensor.dtype, &bytes, &mut values);
    Ok(values)
}

pub(super) fn read_rows(
    file: &Checkpoint,
    tensor: &TensorInfo,
    first: usize,
    rows: usize,
    to: &mut Vec<u8>,
) -> Result<()> {
    read_bytes(file, tensor, first * row_length(tensor), rows * row_length(tensor), to)
}

fn read_bytes(file: &Checkpoint, tensor: &TensorInfo, first: usize, count: usize, to: &mut Vec<u8>) -> Result<()> {
    let (extent, size) = (tensor.extent, tensor.dtype.bitsize() / 8);
    to.resize(count * size, 0);
    Ok(file
        .read_into(Extent { offset: extent.offset + (first * size) as u64, length: to.len() as u64, ..extent }, to)?)
}

/// What each of some rows is multiplied by.
pub(super) fn row_scales(
    file: &Checkpoint,
    scales: Option<&TensorInfo>,
    first: usize,
    rows: usize,
) -> Result<Vec<f32>> {
    match scales {
        None => Ok(vec![1.0; rows]),
        Some(scales) if scales.shape.iter().all(|size| *size == 1) => Ok(read_floats(file, scales)?.repeat(rows)),
        Some(scales) => read_values(file, scales, first, rows),
    }
}

#[inline(always)]
pub(super) fn widen(dtype: Dtype, bytes: &[u8], values: &mut [f32]) {
    #[inline(always)]
    fn each<const SIZE: usize>(bytes: &[u8], values: &mut [f32], widen: impl Fn([u8; SIZE]) -> f32) {
        for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
            *value = widen(*bytes);
        }
    }
    match dtype {
        Dtype::F64 => each(bytes, values, |bytes| f64::from_le_bytes(bytes) as f32),
        Dtype::F32 => each(bytes, values, f32::from_le_bytes),
        Dtype::BF16 => each(bytes, values, |bytes| from_bf16(u16::from_le_bytes(bytes))),
        Dtype::F16 => each(bytes, values, |bytes| from_f16(u16::from_le_bytes(bytes))),
        Dtype::F8_E5M2 => each(bytes, values, |[code]| from_f16(u16::from(code) << 8)),
        Dtype::F8_E4M3 => each(bytes, values, |[code]| from_e4m3(code)),
        Dtype::I64 => each(bytes, values, |bytes| i64::from_le_bytes(bytes) as f32),
        Dtype::I32 => each(bytes, values, |bytes| i32::from_le_bytes(bytes) as f32),
        Dtype::I8 => each(bytes, values, |[code]| f32::from(code as i8)),
        _ => unreachable!("other types are refused when they are found"),
    }
}

/// Written without branches, so that it vectorises.
#[inline(always)]
fn from_f16(code: u16) -> f32 {
    let magnitude = u32::from(code & 0x7fff);
    let rebiased = (magnitude << 13) + if magnitude >= 0x7c00 { 224 << 23 } else { 112 << 23 };
    let bits = if magnitude < 0x400 { (magnitude as f32 / 16_777_216.0).to_bits() } else { rebiased };
    f32::from_bits(bits | u32::from(code & 0x8000) << 16)
}

/// Multiplies each run of `group` values by ConvRot's matrix of that size, which is its own inverse.
#[inline(always)]
pub(super) fn rotate(values: &mut [f32], group: usize) {
    if group == ROTATED {
        return eight_bit::rotate(values);
    }
    for stride in (0..group.ilog2() / 2).map(|digit| 1 << (2 * digit)) {
        for run in values.chunks_exact_mut(4 * stride) {
            for at in 0..stride {
                let old = [0, 1, 2, 3].map(|index| run[at + index * stride]);
                let half_sum = old.iter().sum::<f32>() / 2.0;
                (0..4).for_each(|index| run[at + index * stride] = half_sum - old[3 - index]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f16_has_subnormals_and_infinities() {
        let values = [0x0001, 0x03ff, 0x0400, 0x3c00, 0xc100, 0x7bff, 0xfc00].map(from_f16);
        assert_eq!(
            values,
            [2f32.powi(-24), 1023.0 * 2f32.powi(-24), 2f32.powi(-14), 1.0, -2.5, 65504.0, f32::NEG_INFINITY]
        );
        assert!(from_f16(0x7e00).is_nan());
    }
}
