//! Products in 8 bits where they divide their work, and their fusion with SwiGLU.

use dipper_cpu::{Cpu, Instructions};
use dipper_ops::cases::{Size, table};
use dipper_ops::operations::{Epilogue, Quantise};
use dipper_ops::{Arithmetic, Backend, Format, Options, Reference};

use crate::{options, random_stack, random_tensor};

#[test]
fn products_in_several_batches_and_blocks_give_the_references_bits() {
    // More codes than the shared scratch holds; more rows than a block; a last span of four columns.
    for (format, [tokens, rows, columns], span) in [
        (Format::Int8Rows, [430, 3, 20_484], 1024),
        (Format::Int8Rows, [13, 3300, 40], 40),
        (Format::Int8Rotated, [25, 70, 512], 512),
    ] {
        let run = |backend: &mut dyn Backend| {
            let (input, weights) =
                (random_tensor(backend, tokens, columns), random_stack(backend, format, [1, rows, columns]));
            let [codes, scales, output] =
                [columns / 4, columns.div_ceil(span), rows].map(|width| backend.allocate(tokens, width).unwrap());
            let quantise = Quantise { input, format, span, codes, scales };
            backend.record(quantise).unwrap();
            backend.record(quantise.multiply(weights, Epilogue::Store, output)).unwrap();
            backend.fetch(output).unwrap()
        };
        let expected = run(&mut Reference::default());
        for instructions in Instructions::available() {
            let mut cpu = Cpu::with_instructions(options(Arithmetic::Fast), 3, instructions).unwrap();
            assert!(run(&mut cpu) == expected, "{tokens} by [{rows}, {columns}] on {instructions}");
        }
    }
}

#[test]
fn fusing_swiglu_saves_two_launches_and_changes_no_bit() {
    let cases = table(Arithmetic::Fast);
    let name = "feed_forward narrow transformer Int8Rows";
    let case = cases.iter().find(|case| case.size == Size::Small && case.name.starts_with(name)).unwrap();
    for instructions in Instructions::available() {
        let [fused, unfused] = [vec![], vec!["feed_forward".into()]].map(|plain| {
            let mut cpu =
                Cpu::with_instructions(Options { plain, ..options(Arithmetic::Fast) }, 1, instructions).unwrap();
            assert_eq!(case.check(&mut cpu, Arithmetic::Fast).unwrap().largest_error, 0.0, "{instructions}");
            cpu.counters().launches
        });
        assert_eq!(fused + 2, unfused);
    }
}

#[test]
fn fp8_is_refused() {
    let cases = table(Arithmetic::Fast);
    let case = cases.iter().find(|case| case.name.starts_with("quantised_linear Fp8Rows")).unwrap();
    let mut cpu = Cpu::new(options(Arithmetic::Fast), 1).unwrap();
    assert!(!case.suits(cpu.device()));
    assert!(case.check(&mut cpu, Arithmetic::Fast).unwrap_err().to_string().contains("Fp8Rows"));
}
