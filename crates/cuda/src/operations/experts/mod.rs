//! The chosen experts' products.

pub mod grouped;
mod plain;

use dipper_ops::Result;
use dipper_ops::operations::Experts;

use super::vector;
use crate::Cuda;

pub fn record(cuda: &mut Cuda, experts: &Experts, exact: bool) -> Result<()> {
    if !exact && vector::applies_to_experts(cuda, experts) {
        return vector::experts(cuda, None, experts);
    }
    if !exact && grouped::applies(experts) {
        return grouped::record(cuda, experts);
    }
    plain::record(cuda, experts)
}
