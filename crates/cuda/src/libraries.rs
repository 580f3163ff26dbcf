//! Finds NVIDIA's libraries, or says how to install them.

use cudarc::{cublaslt, driver, nvrtc};
use dipper_ops::{Error, Result};

/// How to get a driver.
pub const DRIVER_REMEDY: &str = "install a current one (on Ubuntu: `sudo ubuntu-drivers install`)";

/// Fails unless NVIDIA's driver is installed.
pub fn load_driver() -> Result<()> {
    // SAFETY: loading the driver runs only its own initialisers.
    match unsafe { driver::sys::is_culib_present() } {
        true => Ok(()),
        false => Err(Error::Unavailable(format!("NVIDIA's driver (libcuda) is missing; {DRIVER_REMEDY}"))),
    }
}

/// Fails unless NVRTC and cuBLASLt are there for a driver of this version.
pub fn load_toolkit(driver_version: i32) -> Result<()> {
    // SAFETY: loading them runs only their own initialisers.
    let found = unsafe { [("NVRTC", nvrtc::sys::is_culib_present()), ("cuBLASLt", cublaslt::sys::is_culib_present())] };
    let Some((name, _)) = found.into_iter().find(|(_, is_there)| !is_there) else { return Ok(()) };
    let packages = if driver_version >= 13_000 {
        "nvidia-cuda-nvrtc nvidia-cublas"
    } else {
        "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12"
    };
    Err(Error::Unavailable(format!("CUDA's {name} is missing; install it with `pip install {packages}`")))
}
