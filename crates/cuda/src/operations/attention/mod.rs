//! Attention within one sequence.

mod latent;
mod plain;
mod split;

use dipper_ops::Result;
use dipper_ops::operations::Attention;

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
