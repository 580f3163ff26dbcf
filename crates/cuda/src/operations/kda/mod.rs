//! Kimi Delta Attention, and its recurrence.

mod plain;

use dipper_ops::Result;
use dipper_ops::operations::DeltaRule;

use crate::Cuda;

pub fn delta_rule(cuda: &mut Cuda, rule: &DeltaRule, exact: bool) -> Result<()> {
    let _ = exact;
    plain::record(cuda, rule)
}
