//! Measures the rate of the device's memory, which bounds decoding.

use std::time::Instant;

use dipper_ops::{Backend, Result};

use crate::Cuda;
use crate::kernel::Argument::Pointer;
use crate::kernel::Kernel;
use crate::launch::Grid;

static COPY: Kernel = Kernel { entry: "copy_memory", sources: &[include_str!("bandwidth.cu")] };

/// What one block copies.
const BLOCK_BYTES: usize = 16 * Grid::THREADS;

impl Cuda {
    /// The bytes a second that a copy within the device's memory reads and writes.
    pub fn memory_rate(&mut self) -> Result<f64> {
        self.settle()?;
        let blocks = (self.context.memory()?.free as usize / 4).min(1 << 30).div_ceil(BLOCK_BYTES).max(1);
        let buffer = self.allocate(2 * blocks, BLOCK_BYTES / 4)?;
        let halves = [0, blocks * BLOCK_BYTES].map(|offset| self.address(buffer) + offset as u64);
        let mut seconds_per_copy = |copies: usize| {
            let start = Instant::now();
            for index in 0..copies {
                let (input, output) =
                    (Pointer("const uint4", halves[index % 2]), Pointer("uint4", halves[1 - index % 2]));
                self.launch(&COPY, Grid::new(blocks, Grid::THREADS), &[&[("input", input), ("output", output)]])?;
            }
            self.finish().map(|()| start.elapsed().as_secs_f64() / copies as f64)
        };
        let estimate = seconds_per_copy(1).and_then(|_| seconds_per_copy(1));
        let seconds = estimate.and_then(|estimate| seconds_per_copy(((0.05 / estimate) as usize).clamp(1, 500)));
        self.free(buffer);
        Ok((2 * blocks * BLOCK_BYTES) as f64 / seconds?)
    }
}
