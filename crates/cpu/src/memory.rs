//! Room for kernels to work in, outputs that threads share, and prefetching.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

/// The size of the scratch that all threads read.
pub const SHARED_BYTES: usize = 8 << 20;
/// The size of each thread's own scratch.
pub const THREAD_BYTES: usize = 5 << 19;
/// The size of a cache line, or a divisor of it.
pub const LINE: usize = 64;

/// Memory with undefined contents that starts on a cache line. It costs nothing until it is touched.
pub struct Scratch(Vec<f32>);

impl Scratch {
    pub fn new(bytes: usize) -> Self {
        Self(vec![0.0; (bytes + LINE).div_ceil(size_of::<f32>())])
    }

    /// Room for `count` values. The scratch grows only for widths far beyond any model's.
    #[inline]
    pub fn take<T: Pod>(&mut self, count: usize) -> &mut [T] {
        let bytes = count * size_of::<T>();
        if bytes + LINE > size_of_val(&*self.0) {
            *self = Self::new(bytes);
        }
        let all: &mut [u8] = bytemuck::cast_slice_mut(&mut self.0);
        let start = all.as_ptr().addr().wrapping_neg() % LINE;
        bytemuck::cast_slice_mut(&mut all[start..start + bytes])
    }
}

/// Cuts `count` values off the front of `room`.
#[inline(always)]
pub fn carve<'a, T>(room: &mut &'a mut [T], count: usize) -> &'a mut [T] {
    room.split_off_mut(..count).expect("the room was sized for all its parts")
}

/// A slice of which several threads write different parts.
pub struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only hands parts of a mutable slice to other threads.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), length: values.len(), borrow: PhantomData }
    }

    /// The `length` values from `start`.
    ///
    /// # Safety
    ///
    /// Parts that are in use at the same time must not overlap.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller keeps the parts apart")]
    pub unsafe fn part(&self, start: usize, length: usize) -> &mut [T] {
        assert!(start <= self.length && length <= self.length - start);
        // SAFETY: the part lies within the borrowed slice, and the caller promises that nothing else refers to it.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }
}

/// Asks for the cache lines that start `distance` bytes after those of `values`. Any address is harmless.
#[inline(always)]
pub fn prefetch<T: ?Sized>(values: &T, distance: usize) {
    let start = std::ptr::from_ref(values).cast::<u8>().wrapping_add(distance);
    for line in 0..size_of_val(values).div_ceil(LINE) {
        prefetch_line(start.wrapping_add(line * LINE));
    }
}

#[inline(always)]
fn prefetch_line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 processor has the instruction, and it never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Prefetches some bytes in instalments, so that they arrive during a computation without holding it up.
pub struct Instalments<'a>(std::slice::Chunks<'a, u8>);

impl<'a> Instalments<'a> {
    /// Divides the part of `range` that lies within `bytes` into at most `count` instalments.
    #[inline(always)]
    pub fn new(bytes: &'a [u8], range: Range<usize>, count: usize) -> Self {
        let size = range.len().div_ceil(count).next_multiple_of(LINE);
        Self(bytes[range.start.min(bytes.len())..range.end.min(bytes.len())].chunks(size))
    }

    #[inline(always)]
    pub fn fetch_next(&mut self) {
        if let Some(bytes) = self.0.next() {
            prefetch(bytes, 0);
        }
    }
}
