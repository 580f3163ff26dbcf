//! A norm, the products that read its result, and the addition of a product to the running sum.

use dipper_ops::operations::{Linear, Norm};
use dipper_ops::{Operation, Result};

use super::are_apart;
use crate::Cuda;
use crate::operations::vector::{self, MOST_MATRICES, Projections};

/// See [`super::launch_first`].
pub fn launch_first(cuda: &mut Cuda, operations: &mut [Operation]) -> Result<Option<usize>> {
    let (norm, rest) = match operations {
        [Operation::Norm(norm), rest @ ..] if is_whole(cuda, norm) => (Some(*norm), rest),
        all => (None, all),
    };
    let follows_norm = |input, output| {
        norm.is_none_or(|norm| norm.output == input && are_apart(&[output], &[norm.input, norm.weight]))
    };
    let first = match rest {
        [Operation::GatedLinear(gated), ..]
            if norm.is_some() && follows_norm(gated.input, gated.output) && vector::applies_to_gated(cuda, gated) =>
        {
            return vector::gated_linear(cuda, norm, gated).map(|()| Some(2));
        }
        [Operation::Linear(first), ..]
            if follows_norm(first.input, first.output) && vector::applies(cuda, first.input, first.weights) =>
        {
            *first
        }
        _ => return Ok(None),
    };

    // Later products with the same input move up, past other products that do not mind.
    let (mut linears, mut count) = ([first; MOST_MATRICES], 1);
    for index in 1..rest.len() {
        let (Operation::Linear(next), true) = (&rest[index], count < MOST_MATRICES) else { break };
        let is_alike = next.input == first.input && next.weights.format == first.weights.format;
        if is_alike && follows_norm(next.input, next.output) && rest[..index].iter().all(|other| commute(next, other)) {
            linears[count] = *next;
            rest[count..=index].rotate_right(1);
            count += 1;
        }
    }
    let add = match rest.get(1) {
        Some(Operation::Add(add))
            if add.input == first.output
                && follows_norm(first.input, add.target)
                && are_apart(&[add.target], &[first.input]) =>
        {
            Some(*add)
        }
        _ => None,
    };
    let joined = usize::from(norm.is_some()) + count + usize::from(add.is_some());
    if joined == 1 {
        return Ok(None);
    }
    vector::projections(cuda, &Projections { norm, linears: &linears[..count], add }).map(|()| Some(joined))
}

/// Whether a product can do a norm's work while it reads its input.
fn is_whole(cuda: &Cuda, norm: &Norm) -> bool {
    norm.weight.size() == norm.input.width() && vector::is_in_quads(cuda, [norm.input, norm.weight])
}

/// Whether a product and an earlier operation may run in either order, or at once.
fn commute(linear: &Linear, earlier: &Operation) -> bool {
    let Operation::Linear(earlier) = earlier else { return false };
    are_apart(&[linear.output, earlier.output], &[linear.input, earlier.input])
}
