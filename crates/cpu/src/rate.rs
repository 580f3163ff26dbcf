//! Measures how fast the processor reads memory, which bounds the speed of decoding.

use std::hint::black_box;
use std::time::{Duration, Instant};

use dipper_ops::Pages;

use crate::Instructions;
use crate::instructions::with_simd;
use crate::memory::{Disjoint, prefetch};
use crate::pool::Pool;
use crate::simd::{Lanes, Simd, vectorised};

const DURATION: Duration = Duration::from_millis(350);

type Block = [Lanes; 4];

/// The bytes a second that `threads` threads read from a buffer well beyond the caches, in the best of several passes.
///
/// It takes about half a second, and for that time 256 MiB to 1 GiB. It is 0 if the memory or the threads are refused.
pub fn memory_rate(threads: usize) -> f64 {
    let bytes = threads.clamp(8, 32) << 25;
    let (Ok(mut pool), Ok(mut pages)) = (Pool::new(threads), Pages::dense(bytes)) else { return 0.0 };
    let blocks: &mut [Block] = bytemuck::cast_slice_mut(&mut pages);
    let count = blocks.len();
    // Pages that were never written are all one page of zeros.
    let parts = Disjoint::new(blocks);
    // SAFETY: the pool's ranges do not overlap.
    pool.spread(count, bytes, &|range, _| unsafe { parts.part(range.start, range.len()) }.fill([[1.0; _]; _]));

    let (instructions, start, mut best) = (Instructions::best(), Instant::now(), Duration::MAX);
    // Some processors do best when left to their own prefetcher.
    for distance in [None, Some(1024), Some(4096)].into_iter().cycle() {
        let pass = Instant::now();
        pool.spread(count, bytes, &|range, _| with_simd!(instructions, simd => read(simd, &blocks[range], distance)));
        best = best.min(pass.elapsed());
        if start.elapsed() > DURATION {
            break;
        }
    }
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
