//! Matrix products.

pub mod plain;

use dipper_ops::Result;
use dipper_ops::operations::Linear;

use crate::Cuda;

pub fn record(cuda: &mut Cuda, linear: &Linear, exact: bool) -> Result<()> {
    let _ = exact;
    plain::record(cuda, linear)
}
