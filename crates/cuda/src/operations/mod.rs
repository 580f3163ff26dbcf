//! The operations' launches, each beside its CUDA C++ and under the name that it has in `dipper_ops::operations`.
//!
//! Every operation has a plain kernel that gives the reference's very bits. Those that matter for speed have others
//! for [`Arithmetic::Fast`].

mod attention;
mod elementwise;
mod experts;
mod head_linear;
mod kda;
mod linear;

use dipper_ops::operations::{Activation, Epilogue};
use dipper_ops::{Arithmetic, Error, Operation, Result};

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
        _ => {
            let _ = cuda;
            false
        }
    }
}

/// Launches the kernels of an operation that has been checked.
pub fn record(cuda: &mut Cuda, operation: &Operation) -> Result<()> {
    let exact = is_exact(cuda, operation);
    match operation {
        Operation::Add(add) => elementwise::add(cuda, add),
        Operation::Attention(attention) => attention::record(cuda, attention, exact),
        Operation::DeltaRule(rule) => kda::delta_rule(cuda, rule, exact),
        Operation::Experts(experts) => experts::record(cuda, experts, exact),
        Operation::HeadLinear(head_linear) => head_linear::record(cuda, head_linear, exact),
        Operation::Linear(linear) => linear::record(cuda, linear, exact),
        _ => Err(Error::Unsupported(format!("`{}` has no CUDA kernel", operation.name()))),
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
