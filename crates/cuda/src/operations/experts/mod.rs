//! The chosen experts' products.

mod plain;

use dipper_ops::Result;
use dipper_ops::operations::Experts;

use crate::Cuda;

pub fn record(cuda: &mut Cuda, experts: &Experts, exact: bool) -> Result<()> {
    let _ = exact;
    plain::record(cuda, experts)
}
