//! The periodic activation of audio autoencoders.
//!
//! The anti-aliased form works on a copy of some samples of some channels. Both filters then run straight through that
//! copy, with taps a row apart, so vectors are full however few the channels are.

use std::ops::Range;

use dipper_ops::operations::Snake;

use super::{Context, row_of};
use crate::memory::{Disjoint, carve};
use crate::simd::{Simd, vectorised};

/// The most samples in a patch.
const SAMPLES: usize = 128;
/// The most channels in a patch.
const CHANNELS: usize = 32;
/// The taps of a filter that meet the even, or the odd, samples of the upsampled signal.
const PHASE_TAPS: usize = Snake::TAPS / 2;
/// The values in each of a patch's arrays, at most.
const ROOM: usize = (SAMPLES + 2 * Snake::DELAY) * CHANNELS;

pub fn run<S: Simd>(context: &mut Context<S>, snake: &Snake) {
    let (simd, store, [samples, channels]) = (context.simd, context.store, snake.input.shape());
    let tensors = [snake.input, snake.frequencies, snake.amplitudes].map(|tensor| store.get::<f32>(tensor));
    let [input, frequencies, amplitudes] = tensors.each_ref().map(|values| &**values);
    let Some(filters) = snake.filters else {
        return context.for_rows(
            snake.output,
            8,
            #[inline(always)]
            |sample, output| {
                output.copy_from_slice(row_of(input, sample, channels));
                activate(frequencies, amplitudes, output);
            },
        );
    };
    let [up, down] = filters.map(|filter| store.get::<f32>(filter).as_chunks().0[0]);
    let signal = Signal { input, samples, channels, up, down };
    let (mut output, runs) = (store.get_mut::<f32>(snake.output), samples.div_ceil(SAMPLES));
    let output = Disjoint::new(&mut output);
    context.pool.spread(channels.div_ceil(CHANNELS) * runs, 24 * input.len(), &|patches, scratch| {
        let room = &mut scratch.take::<f32>(5 * ROOM);
        let mut repeated = [carve(room, ROOM), carve(room, ROOM)];
        for patch in patches.clone() {
            let (first, channel) = (patch % runs * SAMPLES, patch / runs * CHANNELS);
            let (run, strip) = (first..samples.min(first + SAMPLES), channel..channels.min(channel + CHANNELS));
            if patch == patches.start || first == 0 {
                for (rows, all) in repeated.iter_mut().zip([frequencies, amplitudes]) {
                    rows.chunks_exact_mut(strip.len()).for_each(|row| row.copy_from_slice(&all[strip.clone()]));
                }
            }
            let [frequencies, amplitudes] = &repeated;
            vectorised!(simd, signal.filter(run.clone(), strip.clone(), frequencies, amplitudes, room));
            for (sample, values) in run.zip(room.chunks(strip.len())) {
                // SAFETY: each patch is one item.
                unsafe { output.part(sample * channels + channel, values.len()) }.copy_from_slice(values);
            }
        }
    });
}

#[inline(always)]
fn activate(frequencies: &[f32], amplitudes: &[f32], values: &mut [f32]) {
    for ((value, frequency), amplitude) in values.iter_mut().zip(frequencies).zip(amplitudes) {
        *value = Snake::value(*value, *frequency, *amplitude);
    }
}

struct Signal<'a> {
    input: &'a [f32],
    samples: usize,
    channels: usize,
    up: [f32; Snake::TAPS],
    down: [f32; Snake::TAPS],
}

impl Signal<'_> {
    /// Leaves a patch's outputs `[run, strip]` at the start of `room`. Frequencies and amplitudes repeat for each sample.
    #[inline(always)]
    fn filter(
        &self,
        run: Range<usize>,
        strip: Range<usize>,
        frequencies: &[f32],
        amplitudes: &[f32],
        room: &mut [f32],
    ) {
        let (width, rows) = (strip.len(), run.len() + Snake::DELAY);
        let (copy, doubled) = room.split_at_mut(ROOM);
        for (row, values) in copy.chunks_exact_mut(width).take(rows + Snake::DELAY).enumerate() {
            let sample = (run.start + row).saturating_sub(Snake::DELAY).min(self.samples - 1);
            values.copy_from_slice(&row_of(self.input, sample, self.channels)[strip.clone()]);
        }

        // Slot `s` holds the upsampled signal at `2 · run.start + s − DELAY`. Even slots come first, then odd ones.
        let place = |slot: usize| slot % 2 * ROOM + slot / 2 * width;
        for phase in 0..2 {
            let values = &mut doubled[place(phase)..][..rows * width];
            let taps: [_; PHASE_TAPS] =
                std::array::from_fn(|tap| (self.up[2 * tap + phase], (Snake::DELAY - tap) * width));
            correlate(copy, taps, 2.0, values);
            activate(frequencies, amplitudes, values);
        }
        let first = Snake::DELAY.saturating_sub(2 * run.start);
        let last = 2 * (self.samples - run.start) + Snake::DELAY - 1;
        for slot in (0..first).chain(last + 1..2 * rows) {
            let edge = place(slot.clamp(first, last));
            doubled.copy_within(edge..edge + width, place(slot));
        }

        let taps: [_; Snake::TAPS] = std::array::from_fn(|tap| (self.down[tap], place(tap)));
        correlate(doubled, taps, 1.0, &mut copy[..run.len() * width]);
    }
}

/// `output[i] = gain · Σ weight · input[i + offset]` over the `taps`, each a weight and an offset.
#[inline(always)]
fn correlate<const N: usize>(input: &[f32], taps: [(f32, usize); N], gain: f32, output: &mut [f32]) {
    assert!(taps.iter().all(|(_, offset)| offset + output.len() <= input.len()));
    for (index, output) in output.iter_mut().enumerate() {
        let mut sum = 0.0;
        for tap in 0..N {
            // SAFETY: the largest index was checked above.
            sum = taps[tap].0.mul_add(unsafe { *input.get_unchecked(index + taps[tap].1) }, sum);
        }
        *output = gain * sum;
    }
}
