//! Kimi Delta Attention, and its recurrence.

pub mod chunked;
mod plain;
pub mod step;

use dipper_ops::Result;
use dipper_ops::operations::DeltaRule;

use crate::Cuda;

pub fn delta_rule(cuda: &mut Cuda, rule: &DeltaRule, exact: bool) -> Result<()> {
    if !exact && chunked::applies(rule) {
        return chunked::record(cuda, rule, None);
    }
    plain::record(cuda, rule)
}
