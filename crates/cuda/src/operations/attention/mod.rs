//! Attention within one sequence.

mod latent;
mod plain;
pub mod split;

use dipper_ops::Result;
use dipper_ops::operations::{Attention, SparseAttention};

use super::flash;
use crate::Cuda;

pub fn record(cuda: &mut Cuda, attention: &Attention, exact: bool) -> Result<()> {
    if !exact && split::applies(cuda, attention) {
        return split::record(cuda, attention);
    }
    if !exact && flash::applies(attention) {
        return flash::record(cuda, attention);
    }
    if !exact && latent::applies(cuda, attention) {
        return latent::record(cuda, attention);
    }
    plain::record(cuda, attention)
}

/// Sparse attention that gathers nothing, where [`split::applies_to_lists`].
pub fn record_sparse(cuda: &mut Cuda, sparse: &SparseAttention) -> Result<()> {
    let dense_rows = sparse.sparse_rows().start;
    if dense_rows > 0 {
        record(cuda, &sparse.dense(0..dense_rows), false)?;
    }
    split::record_lists(cuda, sparse)
}
