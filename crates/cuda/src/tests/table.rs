//! The table of cases, under each arithmetic.

use dipper_ops::Arithmetic::{self, Exact, Fast};
use dipper_ops::cases::{self, Case, Size};

use super::open;

/// Checks the chosen cases, and names all that fail.
pub fn check(arithmetic: Arithmetic, forms: Option<u32>, chosen: impl Fn(&Case) -> bool) {
    let (mut cuda, mut table) = (open(arithmetic, forms), cases::table(arithmetic));
    table.retain(chosen);
    assert!(!table.is_empty());
    let failures = table.iter().filter_map(|case| match case.check(&mut cuda, arithmetic) {
        Ok(outcome) if outcome.passed() => None,
        other => Some(format!("{}: {other:?}", case.name)),
    });
    let failures: Vec<String> = failures.collect();
    assert!(failures.is_empty(), "{} of {} cases failed:\n{}", failures.len(), table.len(), failures.join("\n"));
}

#[test]
#[ignore = "needs a CUDA device"]
fn small_cases_pass_in_exact() {
    check(Exact, None, |case| case.size == Size::Small);
}

#[test]
#[ignore = "needs a CUDA device"]
fn small_cases_pass_in_fast() {
    check(Fast, None, |case| case.size == Size::Small);
}
