//! Joins neighbouring operations of a small step into one launch.
//!
//! A joined launch writes every tensor that its operations would, so nobody needs to know what is read later.

mod projections;
mod rowwise;

use dipper_ops::{Arithmetic, Operation, Result, Tensor};

use crate::Cuda;

/// Launches two or more of the first `operations` as one, if it can, and returns how many. It may first change their
/// order, where that changes no result.
pub fn launch_first(cuda: &mut Cuda, operations: &mut [Operation]) -> Result<Option<usize>> {
    if cuda.options.arithmetic == Arithmetic::Exact {
        return Ok(None);
    }
    /// No fusion looks further than this.
    const REACH: usize = 12;
    let free = operations.iter().take(REACH).take_while(|operation| !cuda.options.is_plain(operation)).count();
    match &mut operations[..free] {
        [
            Operation::Rotate(query),
            Operation::Rotate(key),
            Operation::Duplicate(keys),
            Operation::Duplicate(values),
            ..,
        ] => rowwise::rotate_and_cache(cuda, [*query, *key], [*keys, *values]),
        [Operation::Combine(combine), Operation::Add(add), ..] => rowwise::combine_and_add(cuda, combine, add),
        operations => projections::launch_first(cuda, operations),
    }
}

/// Whether each tensor that is `written` has a buffer to itself. Blocks run in any order, so a launch needs that.
fn are_apart(written: &[Tensor], read: &[Tensor]) -> bool {
    let is_alone = |(index, tensor): (usize, &Tensor)| {
        written[..index].iter().chain(read).all(|other| other.buffer() != tensor.buffer())
    };
    written.iter().enumerate().all(is_alone)
}
