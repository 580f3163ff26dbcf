//! The table of cases, under each arithmetic and in the forms of each architecture.

use std::sync::{Mutex, PoisonError};

use dipper_ops::Arithmetic::{self, Exact, Fast};
use dipper_ops::cases::{self, Case, Size};
use dipper_ops::{Backend, Operation, Options};

use super::{open, open_with};
use crate::Cuda;

/// Tries cases on several threads, since compiling and the references take most of the time. Names those that fail.
pub fn try_cases(
    cases: &[Case],
    open: impl Fn() -> Cuda + Sync,
    attempt: impl Fn(&Case, &mut Cuda) -> Result<(), String> + Sync,
) {
    // Every back end has a workspace, so tests take turns.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    assert!(!cases.is_empty());
    let most_threads = if cases.iter().any(|case| case.size == Size::Huge) { 1 } else { 8 };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(most_threads);
    // Neighbours share their kernels.
    let (runs, failures) = (Mutex::new(cases.chunks(cases.len().div_ceil(16 * threads))), Mutex::new(Vec::new()));
    let work = || {
        let mut cuda = open();
        for case in std::iter::from_fn(|| runs.lock().unwrap().next()).flatten() {
            if case.suits(cuda.device())
                && let Err(failure) = attempt(case, &mut cuda)
            {
                failures.lock().unwrap().push(format!("{}: {failure}", case.name));
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    let failures = failures.into_inner().unwrap();
    // After a kernel has faulted, all that follows fails too.
    let first = failures[..failures.len().min(40)].join("\n");
    assert!(failures.is_empty(), "{} of {} cases failed, first:\n{first}", failures.len(), cases.len());
}

fn check_on(open: impl Fn() -> Cuda + Sync, arithmetic: Arithmetic, chosen: impl Fn(&Case) -> bool) {
    let mut table = cases::table(arithmetic);
    table.retain(chosen);
    try_cases(&table, open, |case, cuda| match case.check(cuda, arithmetic) {
        Ok(outcome) if outcome.passed() => Ok(()),
        Ok(outcome) => Err(format!("{outcome:?}")),
        Err(error) => Err(error.to_string()),
    });
}

/// Checks the chosen cases, and names those that fail.
pub fn check(arithmetic: Arithmetic, forms: Option<u32>, chosen: impl Fn(&Case) -> bool) {
    check_on(|| open(arithmetic, forms), arithmetic, chosen);
}

/// Opens the device with every operation in its plain form.
pub fn open_plain() -> Cuda {
    let plain = Operation::NAMES.iter().map(ToString::to_string).collect();
    open_with(Options { arithmetic: Fast, plain, ..Options::default() }, None)
}

#[test]
#[ignore = "needs a CUDA device"]
fn small_cases_pass_when_all_is_plain() {
    // Plain kernels give the references' bits, and also read the formats that `exact` never meets.
    check_on(open_plain, Exact, |case| case.size == Size::Small);
    check_on(open_plain, Fast, |case| case.size == Size::Small && case.name.contains(" Int"));
}

/// For the emulator, on which the whole table takes minutes.
#[test]
#[ignore = "needs a CUDA device"]
fn a_sample_of_each_operation_passes() {
    let table = cases::table(Fast);
    let sample = Operation::NAMES.iter().flat_map(|name| {
        let own: Vec<_> = table.iter().filter(|case| case.size == Size::Small && case.operation() == *name).collect();
        own.iter().skip(1).step_by(own.len().div_ceil(3).max(6)).map(|case| &case.name).collect::<Vec<_>>()
    });
    let sample: Vec<_> = sample.collect();
    check(Fast, None, |case| sample.contains(&&case.name));
}

/// Makes a module of tests for the forms of each architecture.
macro_rules! in_forms {
    ($($name:ident: $forms:expr),*) => {$(
        mod $name {
            use super::*;

            #[test]
            #[ignore = "needs a CUDA device"]
            fn small_cases_pass_in_exact() {
                check(Exact, $forms, |case| case.size == Size::Small);
            }

            #[test]
            #[ignore = "needs a CUDA device"]
            fn small_cases_pass_in_fast() {
                check(Fast, $forms, |case| case.size == Size::Small);
            }

            #[test]
            #[ignore = "needs a CUDA device"]
            fn real_cases_pass_in_exact() {
                check(Exact, $forms, |case| case.size == Size::Real);
            }

            #[test]
            #[ignore = "needs a CUDA device"]
            fn real_cases_pass_in_fast() {
                check(Fast, $forms, |case| case.size == Size::Real);
            }

            #[test]
            #[ignore = "needs a CUDA device"]
            fn huge_cases_pass() {
                [Exact, Fast].into_iter().for_each(|arithmetic| check(arithmetic, $forms, |case| case.size == Size::Huge));
            }
        }
    )*};
}

in_forms!(own: None, sm_80: Some(80), sm_86: Some(86));
