//! Sizes that pass the workspace and that the references would take minutes for, against the device's own plain kernels.

use dipper_ops::Arithmetic::{Exact, Fast};
use dipper_ops::cases::Outcome;
use dipper_ops::operations::{Attention, Linear};
use dipper_ops::{Backend, Format, Matrix, Tensor, random_values};

use super::open;

/// What the table allows activations in BF16.
const TOLERANCE: f32 = 4.0 / 256.0;

fn random(backend: &mut dyn Backend, rows: usize, width: usize, seed: u64) -> Tensor {
    let tensor = backend.allocate(rows, width).unwrap();
    backend.write(tensor, &random_values(rows * width, 2.0, seed)).unwrap();
    tensor
}

/// `run` records an operation and returns its output.
fn compare(run: impl Fn(&mut dyn Backend) -> Tensor) {
    let [expected, actual] = [Exact, Fast].map(|arithmetic| {
        let backend: &mut dyn Backend = &mut open(arithmetic, None);
        let output = run(backend);
        backend.fetch(output).unwrap()
    });
    let outcome = Outcome::compare(&expected, &actual, TOLERANCE);
    assert!(outcome.passed(), "{outcome:?}");
}

fn attend([rows, positions]: [usize; 2], [heads, key_heads]: [usize; 2], causal: bool) {
    const WIDTH: usize = 128;
    compare(|backend| {
        let (query, output) = (random(backend, rows, heads * WIDTH, 0), backend.allocate(rows, heads * WIDTH).unwrap());
        let [keys, values] = [1, 2].map(|seed| random(backend, positions, key_heads * WIDTH, seed));
        backend.record(Attention { query, keys, values, heads, key_heads, scale: 0.1, causal, output }).unwrap();
        output
    });
}

#[test]
#[ignore = "needs a CUDA device"]
fn attention_takes_the_keys_of_a_long_clip_head_by_head() {
    attend([300, 110_001], [4, 2], false);
}

#[test]
#[ignore = "needs a CUDA device"]
fn attention_takes_many_queries_in_chunks() {
    attend([2100, 2200], [64, 1], true);
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_product_takes_many_inputs_in_chunks() {
    let [inputs, rows, columns] = [8201, 40, 8192];
    compare(|backend| {
        let weights = backend.load(&[Matrix::random(Format::Bf16, rows, columns, 0).unwrap()]).unwrap();
        let (input, output) = (random(backend, inputs, columns, 1), backend.allocate(inputs, rows).unwrap());
        backend.record(Linear::new(input, weights, output)).unwrap();
        output
    });
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_quantised_product_is_cut_along_each_of_its_sizes() {
    for [inputs, rows, columns] in [[8201, 40, 16_352], [330, 16_300, 8192]] {
        compare(|backend| {
            let weights = backend.load(&[Matrix::random(Format::Int8, rows, columns, 0).unwrap()]).unwrap();
            let (input, output) = (random(backend, inputs, columns, 1), backend.allocate(inputs, rows).unwrap());
            backend.record(Linear::new(input, weights, output)).unwrap();
            output
        });
    }
}
