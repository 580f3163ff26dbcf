//! Tensor maps, which tell Hopper's tensor memory accelerator how to copy boxes out of a matrix.

use std::ffi::c_void;

use cudarc::driver::sys;
use dipper_ops::Result;

use crate::blas::Operand;
use crate::driver::fetch;
use crate::kernel::Argument;

/// The BF16 values in a row of a box: `BOX_COLUMNS` in `hopper.cuh`.
pub const BOX_COLUMNS: usize = 64;

/// `TensorMap` in `formats.cuh`.
pub struct TensorMap(sys::CUtensorMap);

impl TensorMap {
    /// For boxes of `box_rows` rows of one head, out of aligned BF16 `values`. What lies outside them reads as zeros.
    pub fn new(values: Operand, [rows, heads, width]: [usize; 3], head_stride: usize, box_rows: usize) -> Result<Self> {
        let sizes = [width, heads, rows].map(|size| size as u64);
        let strides = [head_stride, values.stride].map(|stride| 2 * stride as u64);
        let box_sizes = [BOX_COLUMNS as u32, 1, box_rows as u32];
        // SAFETY: the call reads three sizes, two strides, three sizes and three steps, and writes one map.
        let encode = |map: &mut _| unsafe {
            sys::cuTensorMapEncodeTiled(
                map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                3,
                values.address as *mut c_void,
                sizes.as_ptr(),
                strides.as_ptr(),
                box_sizes.as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        fetch(sys::CUtensorMap { opaque: [0; 16] }, encode).map(Self)
    }

    pub fn words(&self) -> [u64; 16] {
        self.0.opaque
    }

    pub fn argument(&self) -> Argument<'_> {
        Argument::Value("TensorMap", 64, bytemuck::bytes_of(&self.0.opaque))
    }
}
