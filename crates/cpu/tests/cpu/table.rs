//! Runs the shared table of cases.

use dipper_cpu::{Cpu, Instructions};
use dipper_ops::cases::{Size, table};
use dipper_ops::{Arithmetic, Backend, Device, Operation, Options};

use crate::options;

/// Every instruction set on three threads, and the fastest also on one. Arm is tested under a slow emulator, and x86 has
/// the same threads and the same portable set, so there it is only the fastest.
fn all_set_ups() -> Vec<(Instructions, usize)> {
    let sets = Instructions::available();
    let all = sets.iter().map(|set| (*set, 3)).chain([(sets[0], 1)]);
    all.take(if cfg!(target_arch = "aarch64") { 1 } else { usize::MAX }).collect()
}

fn check(size: Size, options: &Options, set_ups: &[(Instructions, usize)]) {
    let mut cases = table(options.arithmetic);
    cases.retain(|case| case.size == size && case.suits(&Device::host(String::new())));
    // An emulator takes a hundred times as long. Only the vector's primitives are Arm's own, and a sample meets them all.
    if cfg!(all(target_arch = "aarch64", target_os = "linux")) {
        cases = cases.into_iter().step_by(4).collect();
    }
    assert!(!cases.is_empty());
    let mut failures = Vec::new();
    for (instructions, threads) in set_ups {
        let mut cpu = Cpu::with_instructions(options.clone(), *threads, *instructions).unwrap();
        println!("{} cases on {}", cases.len(), cpu.device().description);
        for case in &cases {
            let outcome = case.check(&mut cpu, options.arithmetic).unwrap();
            if !outcome.passed() {
                failures.push(format!("{}: {}: {outcome:?}", cpu.device().description, case.name));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn exact_kernels_give_the_references_bits() {
    check(Size::Small, &options(Arithmetic::Exact), &all_set_ups());
}

#[test]
fn fast_kernels_are_within_their_tolerances() {
    check(Size::Small, &options(Arithmetic::Fast), &all_set_ups());
}

#[test]
fn plain_forms_pass() {
    for (names, arithmetic) in [(Operation::NAMES, Arithmetic::Fast), (&["gated_linear", "kda"], Arithmetic::Exact)] {
        let plain = names.iter().map(|name| name.to_string()).collect();
        check(Size::Small, &Options { plain, ..options(arithmetic) }, &all_set_ups()[..1]);
    }
}

#[test]
#[ignore = "slow: released shapes"]
fn released_shapes_pass() {
    for arithmetic in [Arithmetic::Exact, Arithmetic::Fast] {
        let set_ups: Vec<_> = Instructions::available().into_iter().map(|set| (set, 3)).collect();
        check(Size::Real, &options(arithmetic), &set_ups);
    }
}

#[test]
#[ignore = "slow: released shapes"]
fn offsets_past_two_to_the_31_pass() {
    check(Size::Huge, &options(Arithmetic::Exact), &all_set_ups()[..1]);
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
