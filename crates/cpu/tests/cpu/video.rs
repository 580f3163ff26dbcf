//! The video operations on both sides of the sizes at which they divide their work, and what a profile says of them.

use dipper_cpu::{Cpu, Instructions};
use dipper_ops::cases::{Outcome, Size, table};
use dipper_ops::operations::{Activation, Affine, Attention, Axis, Epilogue, GatedLinear, Linear, Snake, Unfold};
use dipper_ops::{Arithmetic, Backend, Format, Operation, Options, Reference, Tensor};

use crate::memory::{check, run_without_allocating};
use crate::{options, random_stack, random_tensor};

fn check_fast(build: impl Fn(&mut dyn Backend) -> (Operation, Tensor)) {
    let reference: &mut dyn Backend = &mut Reference::default();
    let (operation, output) = build(reference);
    reference.run(&operation).unwrap();
    let expected = reference.fetch(output).unwrap();
    for (instructions, threads) in Instructions::available().into_iter().flat_map(|set| [(set, 1), (set, 3)]) {
        let cpu = &mut Cpu::with_instructions(options(Arithmetic::Fast), threads, instructions).unwrap();
        let outcome = Outcome::compare(&expected, &run_without_allocating(cpu, &build), 2e-5);
        assert!(outcome.passed(), "{operation:?} on {}: {outcome:?}", cpu.device().description);
    }
}

#[test]
fn products_in_several_blocks_passes_and_runs() {
    // Blocks of one pass; ragged blocks and passes; more tokens than a task has sums for; both sides of the thresholds.
    let thresholds = [[128, 20, 160], [129, 20, 160], [9, 20, 128], [129, 20, 256], [129, 20, 288]];
    for [tokens, rows, columns] in [[13, 4200, 30], [19, 530, 515], [2100, 250, 257]].into_iter().chain(thresholds) {
        check_fast(|backend| {
            let (input, weights) =
                (random_tensor(backend, tokens, columns), random_stack(backend, Format::F32, [1, rows, columns]));
            let (bias, output) = (random_tensor(backend, 1, rows), random_tensor(backend, tokens, rows));
            (Affine { input, weights, bias, output }.into(), output)
        });
    }
    for columns in [40, 510] {
        check_fast(|backend| {
            let [input, scratch, output] = [columns, 150, 150].map(|width| random_tensor(backend, 14, width));
            let [gate, up] = [(); 2].map(|()| random_stack(backend, Format::Bf16, [1, 150, columns]));
            (GatedLinear { input, gate, up, activation: Activation::Silu, scratch, output }.into(), output)
        });
        check_fast(|backend| {
            let (input, output) = (random_tensor(backend, 14, columns), random_tensor(backend, 14, 20));
            let weights = random_stack(backend, Format::Bf16, [1, 20, columns]);
            (Linear { input, weights, epilogue: Epilogue::Accumulate, output }.into(), output)
        });
    }
}

#[test]
fn attention_with_more_queries_on_a_key_than_a_task_keeps() {
    // The widest heads that are copied, and the narrowest that are not.
    for (width, causal) in [(160, false), (160, true), (161, false)] {
        check(|backend| {
            let [query, output] = [(); 2].map(|()| random_tensor(backend, 9, 400 * width));
            let [keys, values] = [(); 2].map(|()| random_tensor(backend, 11, width));
            (Attention { query, keys, values, heads: 400, key_heads: 1, scale: 0.1, causal, output }.into(), output)
        });
    }
}

#[test]
fn unfolding_in_several_strips() {
    for (channels, taps) in [(1, 7), (128, 1), (131, 3), (260, 16), (133, 27), (9, 33)] {
        check(|backend| {
            let (input, output) = (random_tensor(backend, 40, channels), random_tensor(backend, 40, channels * taps));
            let samples = Axis { taps, padding: [taps - 1, 0], ..Axis::pointwise(40) };
            let axes = [Axis::pointwise(1), Axis::pointwise(1), samples];
            (Unfold { input, axes, first: 0, output }.into(), output)
        });
    }
}

#[test]
fn snakes_that_end_near_the_edge_of_a_patch() {
    for samples in 126..=132 {
        check(|backend| {
            let [input, output] = [(); 2].map(|()| random_tensor(backend, samples, 33));
            let [frequencies, amplitudes] = [(); 2].map(|()| random_tensor(backend, 1, 33));
            let filters = Some([(); 2].map(|()| random_tensor(backend, 1, Snake::TAPS)));
            (Snake { input, frequencies, amplitudes, filters, output }.into(), output)
        });
    }
}

#[test]
fn a_profile_names_the_parts_of_half_blocks_and_convolutions() {
    let cases = table(Arithmetic::Exact);
    for (whole, part) in
        [("self_attention", "attention"), ("feed_forward", "modulated_norm"), ("convolution", "unfold")]
    {
        let case = cases.iter().find(|case| case.operation() == whole && case.size == Size::Small).unwrap();
        let mut cpu = Cpu::new(Options { profile: true, ..Options::default() }, 1).unwrap();
        assert!(case.check(&mut cpu, Arithmetic::Exact).unwrap().passed());
        let operations = cpu.counters().take().operations;
        assert!(operations[part].calls > 0 && !operations.contains_key(whole), "{operations:?}");
    }
}
