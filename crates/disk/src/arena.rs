//! Aligned buffers, cut from one mapping.

use std::sync::Arc;
use std::{fmt, io, slice};

use bytes::Bytes;
use memmap2::{MmapMut, MmapRaw};

use crate::{ALIGNMENT, Error, Result};

/// Metal wraps only whole pages, and Apple's are larger.
const PAGE: usize = if cfg!(all(target_os = "macos", target_arch = "aarch64")) { 16384 } else { 4096 };

/// One anonymous mapping, cut into slots. A slot costs no memory until it is written.
pub struct Arena {
    /// The whole region, in whole pages, for announcing its address and length to a GPU driver. Never read through
    /// it: the slots' owners may be writing.
    pub memory: Bytes,
    /// The slots, by rising address.
    pub slots: Vec<Slot>,
}

impl Arena {
    /// Maps `count` zeroed slots of [`Arena::slot_stride`] bytes each.
    pub fn new(slot_bytes: usize, count: usize) -> Result<Self> {
        let refused = |cause| Error::Memory { slot_bytes, count, cause };
        let length = Self::slot_stride(slot_bytes);
        let total = length.checked_mul(count).and_then(|total| total.checked_next_multiple_of(PAGE));
        let total = total.ok_or_else(|| refused(io::ErrorKind::OutOfMemory.into()))?;
        let mapping = MmapMut::map_anon(total.max(PAGE)).map_err(refused)?;
        // Huge pages are cheaper to pin for a direct read. A kernel without them refuses, which is harmless.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        let mapping = Arc::new(MmapRaw::from(mapping));
        let slots = (0..count).map(|index| Slot { mapping: mapping.clone(), start: index * length, length }).collect();
        Ok(Self { memory: Bytes::from_owner(Slot { mapping, start: 0, length: total }), slots })
    }

    /// The memory that one slot takes, which is also its length.
    pub fn slot_stride(slot_bytes: usize) -> usize {
        slot_bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT)
    }
}

/// A region of an [`Arena`] that starts at a multiple of 4,096, overlaps no other, and keeps the mapping alive.
pub struct Slot {
    mapping: Arc<MmapRaw>,
    start: usize,
    length: usize,
}

impl Slot {
    /// The first byte. Taking it makes no reference, so it is sound while reads into the slot are in flight.
    pub(crate) fn address(&self) -> *mut u8 {
        self.mapping.as_mut_ptr().wrapping_add(self.start)
    }

    pub(crate) fn length(&self) -> usize {
        self.length
    }
}

impl AsRef<[u8]> for Slot {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the region lies in the mapping that `self` keeps alive, and is written only through `&mut self`.
        unsafe { slice::from_raw_parts(self.address(), self.length) }
    }
}

impl AsMut<[u8]> for Slot {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the region lies in the mapping that `self` keeps alive, and the slots handed out are disjoint.
        unsafe { slice::from_raw_parts_mut(self.address(), self.length) }
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Slot({} bytes at {})", self.length, self.start)
    }
}
