//! The operations' launches, each beside its WGSL and under the name that it has in `dipper_ops::operations`.
//!
//! Every operation has a portable kernel that keeps the reference's order. Those that matter for speed have others for
//! [`Arithmetic::Fast`]. No kernel uses subgroups, whose size differs between devices. lavapipe silently ends a
//! thread's loops after 65,535 turns in all, so longer work is divided between threads or launches.

mod attention;
mod convolve;
mod delta_rule;
mod elementwise;
mod embed;
mod experts;
mod gated_linear;
mod head_linear;
mod kda;
mod linear;
mod norm;
mod residual_mix;
mod rotate;
mod route;

use dipper_ops::{Arithmetic, Operation, Result};

#[cfg(test)]
pub use linear::{FEW_VECTORS, NARROW_TILE};

use crate::Gpu;
use crate::launch::Grid;

/// The threads that hold the 32 running sums of a reference, as in `math.wgsl`.
const LANE_THREADS: usize = 8;

/// The workgroups that keep the largest GPUs busy.
const BUSY_WORKGROUPS: usize = 256;

/// The threads of a workgroup that share a sum along a row.
fn team(exact: bool) -> usize {
    if exact { LANE_THREADS } else { Grid::THREADS }
}

/// Records the kernels of an operation that has been checked.
pub fn record(gpu: &mut Gpu, operation: &Operation) -> Result<()> {
    let plain = gpu.options.is_plain(operation);
    if plain && let Some(parts) = operation.parts() {
        return parts.iter().try_for_each(|part| record(gpu, part));
    }
    let exact = plain || gpu.options.arithmetic == Arithmetic::Exact;
    match operation {
        Operation::Add(add) => elementwise::add(gpu, add),
        Operation::Attention(attention) => attention::record(gpu, attention, exact),
        Operation::Clear(clear) => elementwise::clear(gpu, clear),
        Operation::Combine(combine) => experts::combine(gpu, combine),
        Operation::Convolve(convolve) => convolve::record(gpu, convolve),
        Operation::DeltaRule(rule) => delta_rule::record(gpu, rule, exact),
        Operation::Duplicate(duplicate) => elementwise::duplicate(gpu, duplicate),
        Operation::Embed(embed) => embed::record(gpu, embed),
        Operation::Experts(experts) => experts::record(gpu, experts, exact),
        Operation::Gate(gate) => elementwise::gate(gpu, gate),
        Operation::GatedLinear(gated) => gated_linear::record(gpu, gated, exact),
        Operation::Glu(glu) => elementwise::glu(gpu, glu),
        Operation::HeadLinear(heads) => head_linear::record(gpu, heads, exact),
        Operation::Kda(kda) => kda::record(gpu, kda, exact),
        Operation::Linear(linear) => linear::record(gpu, linear, exact),
        Operation::Norm(norm) => norm::record(gpu, norm, exact),
        Operation::ResidualMix(mix) => residual_mix::record(gpu, mix, exact),
        Operation::Rotate(rotate) => rotate::record(gpu, rotate),
        Operation::Route(route) => route::record(gpu, route),
    }
}
