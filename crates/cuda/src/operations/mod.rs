//! The operations' launches, each beside its CUDA C++ and under the name that it has in `dipper_ops::operations`.
//!
//! Every operation has a plain kernel that gives the reference's very bits. Those that matter for speed have others
//! for [`Arithmetic::Fast`].

mod attention;
mod block;
mod combine;
mod convolution;
mod convolve;
mod elementwise;
mod embed;
mod experts;
mod flash;
mod gather;
mod group_norm;
mod head_linear;
mod heads;
mod indexer;
mod kda;
mod linear;
mod modulated_norm;
mod norm;
mod product;
mod quantise;
mod quantised_attention;
mod quantised_linear;
mod residual_mix;
mod rotate;
mod round;
mod route;
mod rows;
mod snake;
mod tiles;
mod unfold;
pub mod vector;

use dipper_ops::operations::{Activation, Epilogue};
use dipper_ops::{Arithmetic, Operation, Result};

pub use experts::grouped::Sorted;

use crate::Cuda;

/// Whether an operation must keep the reference's order.
fn is_exact(cuda: &Cuda, operation: &Operation) -> bool {
    cuda.options.arithmetic == Arithmetic::Exact || cuda.options.is_plain(operation)
}

/// The parts of a fused operation that has no kernels of its own here, or is asked for in its plain form.
pub fn parts_instead(cuda: &Cuda, operation: &Operation) -> Option<Vec<Operation>> {
    if !is_exact(cuda, operation) && has_fused_form(cuda, operation) { None } else { operation.parts() }
}

/// Whether a fused operation has kernels of its own for these arguments.
fn has_fused_form(cuda: &Cuda, operation: &Operation) -> bool {
    match operation {
        Operation::Affine(affine) => linear::dense::applies(affine.input, affine.weights),
        Operation::Convolution(convolution) => convolution::applies(convolution),
        Operation::FeedForward(half) => block::feed_forward::applies(cuda, half),
        Operation::GatedLinear(gated) if vector::applies_to_gated(cuda, gated) => true,
        Operation::Kda(kda) if kda::chunked::applies(&kda.rule) => true,
        Operation::Kda(kda) if kda::step::applies(cuda, kda) => true,
        Operation::QuantisedAttention(_) => true,
        Operation::SelfAttention(half) => block::self_attention::applies(cuda, half),
        Operation::SparseAttention(sparse) => attention::split::applies_to_lists(cuda, sparse),
        _ => false,
    }
}

/// Launches the kernels of an operation that has been checked.
pub fn record(cuda: &mut Cuda, operation: &Operation) -> Result<()> {
    let exact = is_exact(cuda, operation);
    match operation {
        Operation::Activate(activate) => elementwise::activate(cuda, activate),
        Operation::Add(add) => elementwise::add(cuda, add),
        Operation::AddBias(add_bias) => elementwise::add_bias(cuda, add_bias),
        Operation::Affine(affine) => linear::dense::affine(cuda, affine),
        Operation::Attention(attention) => attention::record(cuda, attention, exact),
        Operation::Clamp(clamp) => elementwise::clamp(cuda, clamp),
        Operation::Clear(clear) => elementwise::clear(cuda, clear),
        Operation::Combine(combine) => combine::record(cuda, combine),
        Operation::Convolution(convolution) => convolution::record(cuda, convolution),
        Operation::Convolve(convolve) => convolve::record(cuda, convolve),
        Operation::DeltaRule(rule) => kda::delta_rule(cuda, rule, exact),
        Operation::Duplicate(duplicate) => elementwise::duplicate(cuda, duplicate),
        Operation::Embed(embed) => embed::record(cuda, embed),
        Operation::Experts(experts) => experts::record(cuda, experts, exact),
        Operation::FeedForward(half) => block::feed_forward::record(cuda, half),
        Operation::Gate(gate) => elementwise::gate(cuda, gate),
        Operation::GatedAdd(gated_add) => elementwise::gated_add(cuda, gated_add),
        Operation::GatedLinear(gated) if vector::applies_to_gated(cuda, gated) => {
            vector::gated_linear(cuda, None, gated)
        }
        Operation::Gather(gather) => gather::record(cuda, gather),
        Operation::Glu(glu) => elementwise::glu(cuda, glu),
        Operation::GroupNorm(norm) => group_norm::record(cuda, norm, exact),
        Operation::HeadLinear(head_linear) => head_linear::record(cuda, head_linear, exact),
        Operation::Heads(heads) => heads::record(cuda, heads, exact),
        Operation::IndexScores(scores) => indexer::score(cuda, scores, exact),
        Operation::Kda(kda) if kda::step::applies(cuda, kda) => kda::step::record(cuda, kda),
        Operation::Kda(kda) if kda::chunked::applies(&kda.rule) => kda::chunked::record(cuda, &kda.rule, Some(kda)),
        Operation::Linear(linear) => linear::record(cuda, linear, exact),
        Operation::ModulatedNorm(norm) => modulated_norm::record(cuda, norm, exact),
        Operation::Norm(norm) => norm::record(cuda, norm, exact),
        Operation::Quantise(quantise) => quantise::record(cuda, quantise),
        Operation::QuantisedLinear(linear) => quantised_linear::record(cuda, linear, exact),
        Operation::QuantisedAttention(attention) => quantised_attention::record(cuda, attention),
        Operation::ResidualMix(mix) => residual_mix::record(cuda, mix, exact),
        Operation::Rotate(rotate) => rotate::record(cuda, rotate),
        Operation::Route(route) => route::record(cuda, route),
        Operation::Select(select) => indexer::select(cuda, select),
        Operation::SelfAttention(half) => block::self_attention::record(cuda, half),
        Operation::Snake(snake) => snake::record(cuda, snake),
        Operation::SparseAttention(sparse) => attention::record_sparse(cuda, sparse),
        Operation::Unfold(unfold) => unfold::record(cuda, unfold),
        Operation::GatedLinear(_) | Operation::IndexKeys(_) | Operation::Kda(_) => {
            unreachable!("`{}` runs as its parts", operation.name())
        }
    }
}

/// The bytes of the prelude's `Activation`.
pub fn activation_bytes(activation: Activation) -> [u8; 12] {
    bytemuck::cast(match activation {
        Activation::Silu => [0, 0, 0],
        Activation::GeluTanh => [1, 0, 0],
        Activation::Situ { gate_cap, up_cap } => [2, gate_cap.to_bits(), up_cap.to_bits()],
    })
}

/// The bytes of the prelude's `Epilogue`.
pub fn epilogue_bytes(epilogue: Epilogue) -> [u8; 8] {
    bytemuck::cast(match epilogue {
        Epilogue::Store => [0, 0],
        Epilogue::Scale(factor) => [1, factor.to_bits()],
        Epilogue::Accumulate => [2, 0u32],
    })
}
