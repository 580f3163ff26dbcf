//! The indexer's scores, with a lane for each head, and the choice of the best positions.

use dipper_ops::PANEL;
use dipper_ops::operations::{IndexScores, Select};

use super::{Context, row_of};
use crate::memory::Disjoint;
use crate::simd::{Lanes, Simd, vectorised};

/// The positions whose sums stay in registers together.
const TILE: usize = 6;
/// The positions whose keys stay in a core's cache while row after row is scored.
const BLOCK: usize = 80 * TILE;

pub fn score<S: Simd>(context: &mut Context<S>, scores: &IndexScores) {
    let (simd, store) = (context.simd, context.store);
    let [query, weights, keys] = [scores.query, scores.weights, scores.keys].map(|tensor| store.get::<f32>(tensor));
    let (query, weights, keys) = (&*query, &*weights, &*keys);
    let ([rows, heads], [positions, width]) = (scores.weights.shape(), scores.keys.shape());
    let mut output = store.get_mut::<f32>(scores.output);
    let output = Disjoint::new(&mut output);
    let cost = rows * size_of_val(keys) * heads.div_ceil(PANEL);
    context.pool.spread(positions.div_ceil(BLOCK) * rows, cost, &|items, scratch| {
        let packed = scratch.take::<Lanes>(heads.div_ceil(PANEL) * width); // [heads / 16, width]
        packed.fill([0.0; PANEL]);
        for item in items {
            let (row, start) = (item % rows, item / rows * BLOCK);
            for (head, channels) in row_of(query, row, heads * width).chunks(width).enumerate() {
                let vectors = packed[head / PANEL * width..].iter_mut();
                vectors.zip(channels).for_each(|(lanes, value)| lanes[head % PANEL] = *value);
            }
            // SAFETY: each block of each row is one item.
            let output = unsafe { output.part(row * positions + start, BLOCK.min(positions - start)) };
            let (seen, unseen) =
                output.split_at_mut(scores.positions_seen(row).saturating_sub(start).min(output.len()));
            unseen.fill(0.0);
            vectorised!(simd, {
                for (keys, seen) in keys[start * width..].chunks(TILE * width).zip(seen.chunks_mut(TILE)) {
                    let tile = score_tile(simd, packed, row_of(weights, row, heads), keys, width);
                    seen.copy_from_slice(&tile[..seen.len()]);
                }
            });
        }
    });
}

/// The scores of up to [`TILE`] keys. The last stands in for those that are missing.
#[inline(always)]
fn score_tile<S: Simd>(simd: S, query: &[Lanes], weights: &[f32], keys: &[f32], width: usize) -> [f32; TILE] {
    let keys: [&[f32]; TILE] = std::array::from_fn(|index| &keys[(index * width).min(keys.len() - width)..][..width]);
    let mut scores = [0.0f32; TILE];
    for (query, weights) in query.chunks_exact(width).zip(weights.chunks(PANEL)) {
        let mut sums = [simd.splat(0.0); TILE];
        for channel in 0..width {
            let heads = simd.load(&query[channel]);
            for index in 0..TILE {
                sums[index] = simd.mul_add(heads, simd.splat(keys[index][channel]), sums[index]);
            }
        }
        for index in 0..TILE {
            for (weight, product) in weights.iter().zip(simd.lanes(sums[index])) {
                scores[index] = weight.mul_add(product.max(0.0), scores[index]);
            }
        }
    }
    scores
}

pub fn select<S: Simd>(context: &mut Context<S>, select: &Select) {
    let (scores, [rows, chosen]) = (&*context.store.get::<u32>(select.scores), select.output.shape());
    let mut output = context.store.get_mut::<u32>(select.output);
    let output = Disjoint::new(&mut output);
    context.pool.spread(rows, 4 * size_of_val(scores), &|rows, scratch| {
        let room = scratch.take(2 * chosen);
        for row in rows {
            let seen = &row_of(scores, row, select.scores.width())[..select.positions_seen(row)];
            // SAFETY: each row is one item.
            select_row(seen, room, unsafe { output.part(row * chosen, chosen) });
        }
    });
}

/// Reads the scores once. Candidates gather in `room`, and whenever that is full its worse half goes.
fn select_row(scores: &[u32], room: &mut [u64], output: &mut [u32]) {
    let (chosen, mut count, mut bar) = (output.len(), 0, u64::MAX);
    for (position, bits) in scores.iter().enumerate() {
        // The lower, the better: first by score, then by position.
        let rank = if bits >> 31 == 0 { bits ^ 0x7fff_ffff } else { *bits };
        let candidate = u64::from(rank) << 32 | position as u64;
        if candidate < bar {
            room[count] = candidate;
            count += 1;
            if count == room.len() {
                (bar, count) = (*room.select_nth_unstable(chosen - 1).1, chosen);
            }
        }
    }
    room[..count].select_nth_unstable(chosen - 1);
    output.iter_mut().zip(room).for_each(|(position, candidate)| *position = *candidate as u32);
    output.sort_unstable();
}
