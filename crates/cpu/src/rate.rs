//! Measures how fast the processor reads memory, which bounds the speed of decoding.

use std::hint::black_box;
use std::time::{Duration, Instant};

use dipper_ops::Pages;

use crate::Instructions;
use crate::instructions::with_simd;
use crate::memory::{Disjoint, prefetch};
use crate::pool::Pool;
use crate::simd::{Lanes, Simd, vectorised};

const PASSES: usize = 5;

type Block = [Lanes; 4];

/// The bytes a second that `threads` threads keep reading from a buffer far beyond the caches: the median pass of the
/// fastest way to read. A token takes long, so a burst would not say what it can get.
///
/// It takes about a second, and for that time 1 GiB. It is 0 if the memory or the threads are refused.
pub fn memory_rate(threads: usize) -> f64 {
    let bytes = 1 << 30;
    let (Ok(mut pool), Ok(mut pages)) = (Pool::new(threads), Pages::dense(bytes)) else { return 0.0 };
    let blocks: &mut [Block] = bytemuck::cast_slice_mut(&mut pages);
    let count = blocks.len();
    // Pages that were never written are all one page of zeros.
    let parts = Disjoint::new(blocks);
    // SAFETY: the pool's ranges do not overlap.
    pool.spread(count, bytes, &|range, _| unsafe { parts.part(range.start, range.len()) }.fill([[1.0; _]; _]));

    let instructions = Instructions::best();
    let median_time = |distance| {
        let mut times = [(); PASSES].map(|()| {
            let pass = Instant::now();
            pool.spread(
                count,
                bytes,
                &|range, _| with_simd!(instructions, simd => read(simd, &blocks[range], distance)),
            );
            pass.elapsed()
        });
        times.sort();
        times[PASSES / 2]
    };
    // Some processors do best when left to their own prefetcher.
    let best = [None, Some(1024), Some(4096)].map(median_time).into_iter().fold(Duration::MAX, Duration::min);
    bytes as f64 / best.as_secs_f64()
}

fn read<S: Simd>(simd: S, blocks: &[Block], distance: Option<usize>) {
    vectorised!(simd, {
        let mut sums = [simd.splat(0.0); 4];
        for block in blocks {
            if let Some(distance) = distance {
                prefetch(block, distance);
            }
            for index in 0..sums.len() {
                sums[index] = simd.add(sums[index], simd.load(&block[index]));
            }
        }
        black_box(sums);
    });
}
