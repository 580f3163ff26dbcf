//! Tests that need NVIDIA's libraries: a real device's, or the emulator's.

mod table;

use dipper_ops::{Arithmetic, Options};

use crate::{Cuda, Request};

/// Opens the device with the forms of an architecture, or its own. Kernels are kept, since tests meet them again and again.
pub fn open(arithmetic: Arithmetic, forms: Option<u32>) -> Cuda {
    let request = Request { cache: Some(std::env::temp_dir().join("dipper-test-kernels")), forms };
    Cuda::open(Options { arithmetic, ..Options::default() }, request).unwrap()
}
