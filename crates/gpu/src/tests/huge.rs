//! Activations of the longest clips: 109,000 rows, which pass every device's binding limit.
//!
//! The device does all the work, and the reference that of a few rows.

use dipper_ops::Arithmetic::{Exact, Fast};
use dipper_ops::cases::Outcome;
use dipper_ops::operations::{Attention, Duplicate, HeadNorm, Heads, Linear};
use dipper_ops::{Backend, Format, Reference, Tensor, random_values};

use super::{ANY_DEVICE, filled, open, options, random_matrices};
use crate::{Gpu, Request};

const ROWS: usize = 109_000;
const HEADS: usize = 56;
const HEAD_WIDTH: usize = 128;
const WIDTH: usize = HEADS * HEAD_WIDTH;

/// Values that 16 bits hold exactly.
fn whole_numbers(count: usize, seed: u64) -> Vec<f32> {
    random_values(count, 100.0, seed).iter().map(|value| value.round() / 64.0).collect()
}

fn numbers(backend: &mut dyn Backend, width: usize, values: &[f32]) -> Tensor {
    filled(backend, values.len() / width, width, bytemuck::cast_slice(values))
}

fn assert_close(expected: &[f32], actual: &[f32], tolerance: f32) {
    let outcome = Outcome::compare(expected, actual, tolerance);
    assert!(outcome.passed(), "{outcome:?}");
}

/// The projection has more than 2³¹ values. Where a buffer cannot hold it (NVIDIA's hold 4 GB), it lies in several.
#[test]
#[ignore = "needs a Vulkan or Metal device with 13 GB"]
fn huge_projections_and_their_heads_match() {
    const COLUMNS: usize = 32;
    let (input, matrices) =
        (whole_numbers(ROWS * COLUMNS, 1), random_matrices(Format::Bf16, [1, 3 * WIDTH, COLUMNS], 2));
    let project = |backend: &mut dyn Backend, input: &[f32]| {
        let (input, weights) = (numbers(backend, COLUMNS, input), backend.load(&matrices).unwrap());
        let [projected, output] = [3 * WIDTH, WIDTH].map(|width| backend.allocate(input.rows(), width).unwrap());
        backend.record(Linear::new(input, weights, projected)).unwrap();
        let (norm, stride) = (Some(HeadNorm { weight: None, epsilon: 1e-5 }), 3 * HEAD_WIDTH);
        backend
            .record(Heads { input: projected, first: HEAD_WIDTH, stride, heads: HEADS, norm, angles: None, output })
            .unwrap();
        [projected, output]
    };
    for arithmetic in [Exact, Fast] {
        let mut gpu = open(arithmetic);
        let most = (gpu.recorder.driver.device.limits().max_buffer_size as usize / (4 * 3 * WIDTH)).min(ROWS);
        let gpu: &mut dyn Backend = &mut gpu;
        let parts: Vec<_> = input.chunks(most * COLUMNS).map(|part| project(gpu, part)).collect();
        // The rows that hold byte 2³¹, byte 2³² and value 2³¹ are among them.
        for row in [0, 24_966, 49_932, 99_864, most - 1, ROWS - 1] {
            let (results, within) = (parts[row / most], row % most);
            let reference: &mut dyn Backend = &mut Reference::default();
            for (expected, actual) in project(reference, &input[row * COLUMNS..][..COLUMNS]).into_iter().zip(results) {
                let actual = gpu.fetch(actual.slice(within..within + 1)).unwrap();
                assert_close(&reference.fetch(expected).unwrap(), &actual, 2e-5);
            }
        }
    }
}

/// The keys and values repeat a few rows, except for the last, which weighs about as much as all the others.
#[test]
#[ignore = "needs a Vulkan or Metal device with 8 GB"]
fn huge_keys_and_values_are_all_attended_to() {
    const PERIOD: usize = 1090;
    const QUERIES: usize = 128;
    let mut queries = whole_numbers(QUERIES * WIDTH, 1);
    queries.iter_mut().step_by(HEAD_WIDTH).for_each(|value| *value = 8.0);
    let periods = [2, 3].map(|seed| whole_numbers(PERIOD * WIDTH, seed));
    // The last head of the last row, when only the last few heads and rows are computed.
    let attend = |backend: &mut dyn Backend, rows: usize, heads: usize| {
        let width = heads * HEAD_WIDTH;
        let last_heads =
            |all: &[f32]| all.chunks(WIDTH).flat_map(|row| &row[WIDTH - width..]).copied().collect::<Vec<_>>();
        let query = numbers(backend, width, &last_heads(&queries[(QUERIES - rows) * WIDTH..]));
        let last: Vec<f32> = (0..width).map(|channel| if channel % HEAD_WIDTH == 0 { 10.0 } else { 0.0 }).collect();
        let [keys, values] = periods.each_ref().map(|period| {
            let (period, all) = (numbers(backend, width, &last_heads(period)), backend.allocate(ROWS, width).unwrap());
            for first in (0..ROWS).step_by(PERIOD) {
                backend.record(Duplicate { input: period, output: all.slice(first..first + PERIOD) }).unwrap();
            }
            backend.write(all.slice(ROWS - 1..ROWS), &last).unwrap();
            all
        });
        let output = backend.allocate(rows, width).unwrap();
        let attention = Attention { query, keys, values, heads, key_heads: heads, scale: 0.16, causal: false, output };
        backend.record(attention).unwrap();
        let result = backend.fetch(output).unwrap().split_off(output.size() - HEAD_WIDTH);
        [keys, values].into_iter().for_each(|tensor| backend.free(tensor));
        result
    };
    let expected = attend(&mut Reference::default(), 1, 1);
    assert_close(&expected, &attend(&mut open(Exact), 2, HEADS), 5e-6);
    for portable in [true, false] {
        let gpu = &mut Gpu::open(options(Fast), Request { portable, ..ANY_DEVICE }).unwrap();
        let tolerance = gpu.device().activation_bits.map_or(2e-5, |bits| 4.0 / (1 << bits) as f32);
        assert_close(&expected, &attend(gpu, QUERIES, HEADS), tolerance);
    }
}
