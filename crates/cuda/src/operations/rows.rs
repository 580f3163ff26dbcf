//! How the kernels that go along rows divide them between threads.
//!
//! A team of threads takes a row in packs of four values, and keeps it in registers. The arithmetics differ only in
//! sums: for the reference's order, the team's first warp reads the row again, value by value.

use dipper_ops::Tensor;

use crate::Cuda;
use crate::kernel::Argument::{Constant, Flag};
use crate::kernel::Named;
use crate::launch::Grid;

/// The device's side of [`Team`].
pub const ROWS: &str = include_str!("rows.cuh");

const WARP: usize = 32;
const LARGEST_TEAM: usize = 512;
/// The most packs of a row that a thread keeps.
const MOST_KEPT: usize = 4;

/// The values that a thread can load at once: four if these tensors and these distances within them allow it, else one.
pub fn pack(cuda: &Cuda, tensors: impl IntoIterator<Item = Tensor>, distances: &[usize]) -> usize {
    let is_aligned = tensors.into_iter().all(|tensor| cuda.address(tensor).is_multiple_of(16));
    if is_aligned && distances.iter().all(|distance| distance.is_multiple_of(4)) { 4 } else { 1 }
}

/// The threads that share a row.
#[derive(Clone, Copy)]
pub struct Team {
    threads: usize,
    pack: usize,
    /// The packs that each keeps, or 0 if the row is too wide and is read again.
    kept: usize,
    exact: bool,
}

impl Team {
    /// For rows of `width` values that can be loaded in packs of `pack`.
    pub fn new(width: usize, pack: usize, exact: bool) -> Self {
        let threads = (width / pack).div_ceil(MOST_KEPT).next_power_of_two().clamp(WARP, LARGEST_TEAM);
        let kept = (width / pack).div_ceil(threads);
        Self { threads, pack, kept: if kept <= MOST_KEPT { kept } else { 0 }, exact }
    }

    /// For a kernel that only adds rows up, in the reference's order.
    pub const ONE_WARP: Self = Self { threads: WARP, pack: 1, kept: 0, exact: true };

    pub fn keeps_rows(self) -> bool {
        self.kept > 0
    }

    pub fn constants(self) -> [Named<'static>; 4] {
        [
            ("TEAM", Constant(self.threads)),
            ("PACK", Constant(self.pack)),
            ("KEPT", Constant(self.kept)),
            ("EXACT", Flag(self.exact)),
        ]
    }

    /// Warps share a block, and a larger team has its own.
    pub fn grid(self, rows: usize) -> Grid {
        let threads = if self.threads == WARP { 4 * WARP } else { self.threads };
        Grid::new(rows.div_ceil(threads / self.threads), threads)
    }
}
