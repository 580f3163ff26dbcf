//! Matrix products.

mod decoded;
pub mod dense;
pub mod heads;
pub mod plain;
mod tiled;

use dipper_ops::Result;
use dipper_ops::operations::Linear;

use super::vector;
use crate::Cuda;

pub fn record(cuda: &mut Cuda, linear: &Linear, exact: bool) -> Result<()> {
    if !exact && vector::applies(cuda, linear.input, linear.weights) {
        return vector::linear(cuda, linear);
    }
    if !exact && dense::applies(linear.input, linear.weights) {
        return dense::record(cuda, linear);
    }
    if !exact && decoded::applies(linear) {
        return decoded::record(cuda, linear);
    }
    if !exact && tiled::applies(linear) {
        return tiled::record(cuda, linear);
    }
    plain::record(cuda, linear)
}
