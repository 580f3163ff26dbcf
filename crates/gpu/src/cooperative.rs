//! Cooperative matrices: NVIDIA's and AMD's matrix units, and Apple's simdgroup matrices.
//!
//! They multiply FP16 and add in `f32`. FP16 has a narrow range, so each operand is first divided by a power of two
//! that brings its largest value just below 2¹⁵, and the sums are multiplied back. Nothing can overflow, and a value
//! keeps all 11 bits unless it is 2²⁸ times smaller than the largest that shares its scale.

use dipper_ops::DeviceKind;
use wgpu::{CooperativeScalarType, Features};

use crate::platform;

/// What a device must be opened with.
pub const FEATURES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16);
/// The significant bits of FP16.
pub const BITS: u32 = 11;
/// The size of the buffer that holds operands in FP16: 2,048 rows of H3's widest input.
pub const PACKED_BYTES: usize = 64 << 20;

/// The shape of a device's cooperative matrices.
#[derive(Clone, Copy, Debug)]
pub struct Matrices {
    /// The rows and columns of each.
    pub tile: usize,
    /// The most threads that share one. Where a driver picks fewer, several subgroups do the same work.
    pub subgroup: usize,
}

impl Matrices {
    /// The largest that the adapter has.
    pub fn of(adapter: &wgpu::Adapter) -> Option<Self> {
        // lavapipe takes minutes to compile these kernels, which is worth it only for testing them.
        if adapter.get_info().device_type == wgpu::DeviceType::Cpu && !cfg!(test) {
            return None;
        }
        let square = adapter.cooperative_matrix_properties().into_iter().filter(|shape| {
            [shape.n_size, shape.k_size] == [shape.m_size; 2]
                && (shape.ab_type, shape.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
        });
        let tile = square.map(|shape| shape.m_size as usize).max()?;
        // For Metal, wgpu reports the bounds of every GPU that a Mac has ever had.
        let subgroup = if platform::KIND == DeviceKind::Metal { 32 } else { adapter.get_info().subgroup_max_size };
        let suits = adapter.features().contains(FEATURES) && (tile as u32..=64).contains(&subgroup);
        suits.then_some(Self { tile, subgroup: subgroup as usize })
    }

    /// The work that multiply-adds amount to, in those of the plain tiled kernel. Only the larger tile has units of
    /// its own, which are at least four times as fast.
    pub fn cost(self, multiply_adds: usize) -> usize {
        if self.tile > 8 { multiply_adds / 4 } else { multiply_adds }
    }
}
