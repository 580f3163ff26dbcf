//! The operations' launches, each beside its WGSL and under the name that it has in `dipper_ops::operations`.
//!
//! Every operation has a portable kernel that keeps the reference's order. Those that matter for speed have others for
//! [`Arithmetic::Fast`]. Only those with cooperative matrices depend on the size of a subgroup. lavapipe silently ends
//! a thread's loops after 65,535 turns in all, so longer work is divided between threads or launches.

mod affine;
mod attention;
mod convolution;
mod convolve;
mod delta_rule;
mod elementwise;
mod embed;
mod experts;
mod flash;
mod gated_add;
mod gated_linear;
mod group_norm;
mod head_linear;
mod heads;
mod kda;
mod linear;
mod linear_cooperative;
mod modulated_norm;
mod norm;
mod residual_mix;
mod rotate;
mod route;
mod snake;

use dipper_ops::{Arithmetic, Format, Operation, Result};

#[cfg(test)]
pub use linear::{FEW_VECTORS, NARROW_TILE};

use crate::Gpu;
use crate::cooperative::Matrices;
use crate::launch::Grid;

/// The scaling of operands for FP16.
const SCALING: &str = include_str!("scaling.wgsl");
/// The workgroup memory of kernels with cooperative matrices.
const TILES: &str = include_str!("tiles.wgsl");

/// The threads that hold the 32 running sums of a reference, as in `math.wgsl`.
const LANE_THREADS: usize = 8;

/// The workgroups that keep the largest GPUs busy.
const BUSY_WORKGROUPS: usize = 256;

/// The threads of a workgroup that share a sum along a row.
fn team(exact: bool) -> usize {
    if exact { LANE_THREADS } else { Grid::THREADS }
}

/// Records and counts an operation that has been checked. The largest ones show in a profile as their parts.
pub fn run(gpu: &mut Gpu, operation: &Operation) -> Result<()> {
    // A block with F32 weights keeps its attention in `f32` too.
    let in_f32 =
        matches!(operation, Operation::SelfAttention(block) if block.branch.output.weights.format == Format::F32);
    let matrices = gpu.limits.matrices.filter(|_| !in_f32);
    let mut run_one = |operation: &Operation| {
        gpu.recorder.begin(operation.name());
        record(gpu, operation, matrices)?;
        gpu.recorder.end();
        gpu.recorder.counters.count(operation);
        Ok(())
    };
    match operation {
        Operation::Convolution(_) | Operation::FeedForward(_) | Operation::SelfAttention(_) => {
            operation.parts().iter().flatten().try_for_each(run_one)
        }
        _ => run_one(operation),
    }
}

/// `matrices` are those that attention may use.
fn record(gpu: &mut Gpu, operation: &Operation, matrices: Option<Matrices>) -> Result<()> {
    let plain = gpu.options.is_plain(operation);
    if plain && let Some(parts) = operation.parts() {
        return parts.iter().try_for_each(|part| record(gpu, part, matrices));
    }
    let exact = plain || gpu.options.arithmetic == Arithmetic::Exact;
    match operation {
        Operation::Activate(activate) => elementwise::activate(gpu, activate),
        Operation::Add(add) => elementwise::add(gpu, add),
        Operation::AddBias(add) => affine::add_bias(gpu, add),
        Operation::Affine(affine) => affine::record(gpu, affine, exact),
        Operation::Attention(attention) if !exact && flash::suits(gpu, attention) => {
            flash::record(gpu, attention, matrices)
        }
        Operation::Attention(attention) => attention::record(gpu, attention, exact),
        Operation::Clear(clear) => elementwise::clear(gpu, clear),
        Operation::Combine(combine) => experts::combine(gpu, combine),
        Operation::Convolve(convolve) => convolve::record(gpu, convolve),
        Operation::DeltaRule(rule) => delta_rule::record(gpu, rule, exact),
        Operation::Duplicate(duplicate) => elementwise::duplicate(gpu, duplicate),
        Operation::Embed(embed) => embed::record(gpu, embed),
        Operation::Experts(experts) => experts::record(gpu, experts, exact),
        Operation::Gate(gate) => elementwise::gate(gpu, gate),
        Operation::GatedAdd(add) => gated_add::record(gpu, add),
        Operation::GatedLinear(gated) => gated_linear::record(gpu, gated, exact),
        Operation::Glu(glu) => elementwise::glu(gpu, glu),
        Operation::GroupNorm(norm) => group_norm::record(gpu, norm),
        Operation::HeadLinear(heads) => head_linear::record(gpu, heads, exact),
        Operation::Heads(heads) => heads::record(gpu, heads),
        Operation::Kda(kda) => kda::record(gpu, kda, exact),
        Operation::Linear(linear) => linear::record(gpu, linear, exact),
        Operation::ModulatedNorm(norm) => modulated_norm::record(gpu, norm, exact),
        Operation::Norm(norm) => norm::record(gpu, norm, exact),
        Operation::Quantise(_) | Operation::QuantisedLinear(_) => {
            Err(dipper_ops::Error::Arguments("this device declares no 8-bit format".into()))
        }
        Operation::ResidualMix(mix) => residual_mix::record(gpu, mix, exact),
        Operation::Rotate(rotate) => rotate::record(gpu, rotate),
        Operation::Route(route) => route::record(gpu, route),
        Operation::Snake(snake) => snake::record(gpu, snake),
        Operation::Unfold(unfold) => convolution::unfold(gpu, unfold),
        Operation::Convolution(_) | Operation::FeedForward(_) | Operation::SelfAttention(_) => run(gpu, operation),
    }
}
