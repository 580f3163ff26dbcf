//! Host memory taken straight from the operating system.

use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use memmap2::MmapMut;

use crate::{Error, Result};

/// Zeroed, page-aligned memory. It costs nothing until it is touched, and returns to the system when dropped, so the
/// resident size follows what Dipper holds. The alignment suits SIMD, direct reads and Metal's buffers without a copy.
#[derive(Debug)]
pub struct Pages(MmapMut);

impl Pages {
    /// Maps `bytes` bytes.
    pub fn new(bytes: usize) -> Result<Self> {
        MmapMut::map_anon(bytes).map(Self).map_err(|_| Error::OutOfMemory { memory: "host", bytes })
    }

    /// The same for memory that will be filled to its end: huge pages then save faults and address translations.
    pub fn dense(bytes: usize) -> Result<Self> {
        let pages = Self::new(bytes)?;
        // The advice is optional, and a kernel without huge pages refuses it.
        #[cfg(target_os = "linux")]
        let _ = pages.0.advise(memmap2::Advice::HugePage);
        Ok(pages)
    }

    /// Gives up writing, so that the memory can be shared.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self.0)
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
