//! The operations' launches, each beside its CUDA C++ and under the name that it has in `dipper_ops::operations`.
//!
//! Every operation has a plain kernel that gives the reference's very bits. Those that matter for speed have others
//! for [`Arithmetic::Fast`].

mod elementwise;

use dipper_ops::operations::{Activation, Epilogue};
use dipper_ops::{Arithmetic, Error, Operation, Result};

use crate::Cuda;

/// Whether an operation must keep the reference's order.
fn is_exact(cuda: &Cuda, operation: &Operation) -> bool {
    cuda.options.arithmetic == Arithmetic::Exact || cuda.options.is_plain(operation)
}

/// The parts of a fused operation that has no kernels of its own here, or is asked for in its plain form.
pub fn parts_instead(_cuda: &Cuda, operation: &Operation) -> Option<Vec<Operation>> {
    operation.parts()
}

/// Launches the kernels of an operation that has been checked.
pub fn record(cuda: &mut Cuda, operation: &Operation) -> Result<()> {
    let _exact = is_exact(cuda, operation);
    match operation {
        Operation::Add(add) => elementwise::add(cuda, add),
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
