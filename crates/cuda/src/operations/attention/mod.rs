//! Attention within one sequence.

mod plain;

use dipper_ops::Result;
use dipper_ops::operations::Attention;

use crate::Cuda;

pub fn record(cuda: &mut Cuda, attention: &Attention, exact: bool) -> Result<()> {
    let _ = exact;
    plain::record(cuda, attention)
}
