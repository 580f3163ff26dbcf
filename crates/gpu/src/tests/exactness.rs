//! In exact arithmetic, no bit depends on how the work is divided, or on where it lies.

use std::ops::Range;

use dipper_ops::Arithmetic::Exact;
use dipper_ops::operations::{Activation, Attention, DeltaRule, Experts, Kda, Linear, Norm, ResidualMix};
use dipper_ops::{Backend, Format, Operation, Tensor, random_values};

use super::{bits, filled, open, random, random_matrices, random_weights};

const ROWS: usize = 70;

/// Runs all rows in one call, and then in uneven calls. `prepare` gives the output, and the operation for some rows.
fn assert_same_in_any_calls<Call: Fn(Range<usize>) -> Operation>(prepare: impl Fn(&mut dyn Backend) -> (Tensor, Call)) {
    let gpu = &mut open(Exact);
    let [whole, divided] = [&[0, ROWS][..], &[0, 1, 2, 5, 14, 47, ROWS]].map(|cuts| {
        let (output, call) = prepare(gpu);
        cuts.windows(2).for_each(|cut| gpu.run(&call(cut[0]..cut[1])).unwrap());
        bits(gpu, output)
    });
    assert!(whole.iter().all(|word| f32::from_bits(*word).is_normal()));
    assert_eq!(whole, divided);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn products_do_not_depend_on_the_rows_in_a_call() {
    for (format, columns) in [(Format::F32, 77), (Format::Bf16, 288), (Format::Mxfp4, 288)] {
        assert_same_in_any_calls(|gpu| {
            let (input, weights) = (random(gpu, ROWS, columns, 1), random_weights(gpu, format, [1, 37, columns], 2));
            let output = gpu.allocate(ROWS, 37).unwrap();
            (output, move |rows: Range<usize>| {
                Linear::new(input.slice(rows.clone()), weights, output.slice(rows)).into()
            })
        });
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn attention_does_not_depend_on_the_rows_in_a_call() {
    // The rows cross the end of a block, and the merge takes four blocks at a time.
    let earlier = 5 * Attention::BLOCK - 30;
    assert_same_in_any_calls(|gpu| {
        let (query, cache) = (random(gpu, ROWS, 2 * 40, 1), random(gpu, earlier + ROWS, 40, 2));
        let output = gpu.allocate(ROWS, 2 * 32).unwrap();
        (output, move |rows: Range<usize>| {
            let (keys, query, output) =
                (cache.slice(0..earlier + rows.end), query.slice(rows.clone()), output.slice(rows));
            Attention { query, keys, values: keys, heads: 2, key_heads: 1, scale: 0.4, causal: true, output }.into()
        })
    });
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn kda_does_not_depend_on_the_rows_in_a_call() {
    assert_same_in_any_calls(|gpu| {
        let by_row = [1, 2, 3, 4, 5, 6].map(|seed| random(gpu, ROWS, 64, seed));
        let taps = [7, 8, 9].map(|seed| random(gpu, 64, 4, seed));
        let [history, decay_bias, log_rate, strength, state, norm] =
            [(9, 64), (1, 64), (1, 2), (ROWS, 2), (64, 32), (1, 32)].map(|(rows, width)| random(gpu, rows, width, 10));
        (by_row[5], move |rows: Range<usize>| {
            let [query, key, value, decay_input, gate, output] = by_row.map(|tensor| tensor.slice(rows.clone()));
            let (strength, decay_floor) = (strength.slice(rows), Some(-5.0));
            let rule = DeltaRule { query, key, value, decay_input, decay_bias, log_rate, decay_floor, strength, state };
            Kda { taps, history, rule, norm, epsilon: 1e-5, gate, output }.into()
        })
    });
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn norms_and_residuals_do_not_depend_on_the_rows_in_a_call() {
    assert_same_in_any_calls(|gpu| {
        let (input, weight, output) = (random(gpu, ROWS, 600, 1), random(gpu, 1, 600, 2), random(gpu, ROWS, 600, 3));
        (output, move |rows: Range<usize>| {
            Norm { input: input.slice(rows.clone()), weight, epsilon: 1e-5, output: output.slice(rows) }.into()
        })
    });
    assert_same_in_any_calls(|gpu| {
        let by_row = [1, 2, 3].map(|seed| random(gpu, ROWS, 600, seed));
        let [norm, projection] = [4, 5].map(|seed| random(gpu, 1, 600, seed));
        (by_row[2], move |rows: Range<usize>| {
            let [saved, running, output] = by_row.map(|tensor| tensor.slice(rows.clone()));
            ResidualMix { saved, running, norm, projection, epsilon: 1e-5, output }.into()
        })
    });
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn results_do_not_depend_on_alignment() {
    let gpu: &mut dyn Backend = &mut open(Exact);
    let values = random_values(9 * 96, 1.0, 1);
    let (weight, weights) = (random(gpu, 1, 96, 2), random_weights(gpu, Format::Bf16, [1, 96, 96], 3));
    let [aligned, shifted] = [0, 1].map(|shift| {
        let input = gpu.allocate(shift + values.len(), 1).unwrap().slice(shift..shift + values.len()).view(9, 96);
        gpu.write(input, &values).unwrap();
        let output = gpu.allocate(9, 96).unwrap();
        let operations: [Operation; 4] = [
            Linear::new(input, weights, output).into(),
            Norm { input, weight, epsilon: 1e-5, output }.into(),
            ResidualMix { saved: input, running: input, norm: weight, projection: weight, epsilon: 1e-5, output }
                .into(),
            Attention {
                query: input,
                keys: input,
                values: input,
                heads: 2,
                key_heads: 2,
                scale: 0.2,
                causal: true,
                output,
            }
            .into(),
        ];
        operations.map(|operation| gpu.run(&operation).map(|()| bits(gpu, output)).unwrap())
    });
    assert_eq!(aligned, shifted);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn experts_do_not_depend_on_how_they_are_divided() {
    let gpu: &mut dyn Backend = &mut open(Exact);
    let stacks = [1, 2, 3].map(|seed| random_matrices(Format::Mxfp4, [5, 64, 64], seed));
    let choices: Vec<u32> = (0..2 * ROWS as u32).map(|pair| pair * 3 % 5).collect();
    let (input, choices) = (random(gpu, ROWS, 64, 4), filled(gpu, ROWS, 2, &choices));
    let [together, apart] = [&[0, 5][..], &[0, 1, 2, 5]].map(|cuts| {
        let [scratch, output] = [(); 2].map(|()| gpu.allocate(2 * ROWS, 64).unwrap());
        for cut in cuts.windows(2).rev() {
            let [gate, up, down] = stacks.each_ref().map(|matrices| gpu.load(&matrices[cut[0]..cut[1]]).unwrap());
            let (first, activation) = (cut[0], Activation::Silu);
            gpu.record(Experts { input, choices, first, gate, up, down, activation, scratch, output }).unwrap();
        }
        bits(gpu, output)
    });
    assert!(!together.contains(&0));
    assert_eq!(together, apart);
}
