//! The outer-product kernel, and how it reproduces the reference's dot product.
//!
//! That dot product keeps 32 sums and adds them in a tree. Here each of the 32 is a small matrix product of its own, over
//! every 32nd column. Taken in the order of the tree's leaves, they can be added as they come, like carries in a counter.

use dipper_ops::math::LANES;

use crate::simd::{Lanes, Simd};

/// The partial sums that wait in the tree at most.
pub const LEVELS: usize = LANES.ilog2() as usize;
/// The steps in one turn of the kernel's loop. A core that runs two threads has no time for more of the loop's own work.
const UNROLLED: usize = 4;

/// The lane of a dot product that is the tree's `leaf`-th, and also the other way round.
#[inline(always)]
pub fn lane_of(leaf: usize) -> usize {
    usize::from((leaf as u8).reverse_bits() >> (8 - LEVELS))
}

/// `sums[n] += Σ vectors[step] · scalars[step · step_stride + n · sum_stride]`, in the order of the steps.
#[inline(always)]
pub fn accumulate<S: Simd, const N: usize>(
    simd: S,
    mut sums: [S::Vector; N],
    vectors: &[Lanes],
    scalars: &[f32],
    [step_stride, sum_stride]: [usize; 2],
) -> [S::Vector; N] {
    assert!(vectors.is_empty() || (vectors.len() - 1) * step_stride + (N - 1) * sum_stride < scalars.len());
    let (whole, rest) = vectors.as_chunks::<UNROLLED>();
    for (index, vectors) in whole.iter().enumerate() {
        for step in 0..UNROLLED {
            // SAFETY: the largest index was checked above.
            unsafe {
                add_step(simd, &mut sums, &vectors[step], scalars, (index * UNROLLED + step) * step_stride, sum_stride)
            };
        }
    }
    for (step, vector) in (whole.len() * UNROLLED..).zip(rest) {
        // SAFETY: as above.
        unsafe { add_step(simd, &mut sums, vector, scalars, step * step_stride, sum_stride) };
    }
    sums
}

/// `sums[n] += vector · scalars[first + n · stride]`
///
/// # Safety
///
/// Those scalars must exist.
#[inline(always)]
unsafe fn add_step<S: Simd, const N: usize>(
    simd: S,
    sums: &mut [S::Vector; N],
    vector: &Lanes,
    scalars: &[f32],
    first: usize,
    stride: usize,
) {
    let vector = simd.load(vector);
    for n in 0..N {
        // SAFETY: the caller has checked the index.
        let scalar = unsafe { *scalars.get_unchecked(first + n * stride) };
        sums[n] = simd.mul_add(vector, simd.splat(scalar), sums[n]);
    }
}

/// Adds a leaf's sums to the tree, whose branches wait in `waiting` `[LEVELS, N]`. The last leaf fills `totals`.
#[inline(always)]
pub fn add_leaf<S: Simd, const N: usize>(
    simd: S,
    leaf: usize,
    mut sums: [S::Vector; N],
    waiting: &mut [Lanes],
    totals: &mut [Lanes],
) {
    let (waiting, level) = (waiting.as_chunks_mut::<N>().0, leaf.trailing_ones() as usize);
    for branch in &waiting[..level] {
        for n in 0..N {
            sums[n] = simd.add(sums[n], simd.load(&branch[n]));
        }
    }
    store(simd, sums, if level == LEVELS { totals } else { &mut waiting[level] });
}

#[inline(always)]
pub fn store<S: Simd, const N: usize>(simd: S, sums: [S::Vector; N], target: &mut [Lanes]) {
    let target = &mut target[..N];
    for n in 0..N {
        target[n] = simd.lanes(sums[n]);
    }
}
