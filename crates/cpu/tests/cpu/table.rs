//! Runs the shared table of cases.

use dipper_cpu::{Cpu, Instructions};
use dipper_ops::cases::{Size, table};
use dipper_ops::{Arithmetic, Backend, Operation, Options};

use crate::options;

fn check(size: Size, options: &Options, sets: &[Instructions], thread_counts: &[usize]) {
    let mut cases = table(options.arithmetic);
    cases.retain(|case| case.size == size);
    assert!(!cases.is_empty());
    let mut failures = Vec::new();
    for instructions in sets {
        for threads in thread_counts {
            let mut cpu = Cpu::with_instructions(options.clone(), *threads, *instructions).unwrap();
            println!("{} cases on {}", cases.len(), cpu.device().description);
            for case in &cases {
                let outcome = case.check(&mut cpu, options.arithmetic).unwrap();
                if !outcome.passed() {
                    failures.push(format!("{}: {}: {outcome:?}", cpu.device().description, case.name));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn exact_kernels_give_the_references_bits() {
    check(Size::Small, &options(Arithmetic::Exact), &Instructions::available(), &[1, 3]);
}

#[test]
fn fast_kernels_are_within_their_tolerances() {
    check(Size::Small, &options(Arithmetic::Fast), &Instructions::available(), &[1, 3]);
}

#[test]
fn plain_forms_pass() {
    for (names, arithmetic) in [(Operation::NAMES, Arithmetic::Fast), (&["gated_linear", "kda"], Arithmetic::Exact)] {
        let plain = names.iter().map(|name| name.to_string()).collect();
        check(Size::Small, &Options { plain, ..options(arithmetic) }, &Instructions::available()[..1], &[3]);
    }
}

#[test]
#[ignore = "slow: released shapes"]
fn released_shapes_pass() {
    for arithmetic in [Arithmetic::Exact, Arithmetic::Fast] {
        check(Size::Real, &options(arithmetic), &Instructions::available(), &[3]);
    }
}

#[test]
#[ignore = "slow: released shapes"]
fn offsets_past_two_to_the_31_pass() {
    check(Size::Huge, &options(Arithmetic::Exact), &Instructions::available()[..1], &[3]);
}

#[test]
fn a_plain_fused_operation_launches_its_parts() {
    let cases = table(Arithmetic::Exact);
    let case = cases.iter().find(|case| case.operation() == "kda").unwrap();
    for (plain, launches) in [(vec![], 1), (vec!["kda".into()], 6)] {
        let mut cpu = Cpu::new(Options { plain, profile: true, ..Options::default() }, 1).unwrap();
        assert!(case.check(&mut cpu, Arithmetic::Exact).unwrap().passed());
        let counters = cpu.counters().take();
        assert_eq!((counters.launches, counters.operations["kda"].calls), (launches, 1));
        assert!(counters.busy_seconds > 0.0);
    }
}
