//! Measures the rate of the device's memory.

use std::time::Instant;

use dipper_ops::Result;

use crate::Gpu;
use crate::kernel::Argument::{Array, WriteArray};
use crate::kernel::Kernel;
use crate::launch::Grid;

static COPY: Kernel = Kernel { entry: "copy", sources: &[include_str!("bandwidth.wgsl")] };
/// The bytes that a workgroup copies.
const WORKGROUP_BYTES: usize = 4 * 16 * Grid::THREADS;

impl Gpu {
    /// The bytes read plus the bytes written in a second, by copies that are too large for any cache.
    ///
    /// It takes about a tenth of a second, and up to 1 GiB of the device's memory meanwhile.
    pub fn memory_rate(&mut self) -> Result<f64> {
        let spare = crate::platform::memory(&self.recorder.driver.device).map_or(128 << 20, |memory| memory.free / 4);
        let workgroups =
            (spare as usize).min(512 << 20).min(self.limits.binding_bytes).div_ceil(WORKGROUP_BYTES).max(1);
        let bytes = workgroups * WORKGROUP_BYTES;
        let buffers = [self.recorder.storage(bytes)?, self.recorder.storage(bytes)?];
        let mut seconds_per_copy = |copies: usize| {
            let start = Instant::now();
            for index in 0..copies {
                let arguments =
                    [("input", Array(&buffers[index % 2], 4)), ("output", WriteArray(&buffers[1 - index % 2]))];
                self.launch(&COPY, Grid::new(workgroups, Grid::THREADS), &[&arguments])?;
            }
            self.recorder.finish().map(|()| start.elapsed().as_secs_f64() / copies as f64)
        };
        seconds_per_copy(2)?;
        let estimate = seconds_per_copy(1)?;
        let seconds = seconds_per_copy(((0.1 / estimate) as usize).clamp(1, 500))?;
        self.launcher.forget_buffers();
        Ok(2.0 * bytes as f64 / seconds)
    }
}
