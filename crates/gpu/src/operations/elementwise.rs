//! Operations that treat each value on its own, and the updates that they share with the ends of products.

use dipper_ops::operations::{Activate, Activation, Add, Clamp, Clear, Duplicate, Epilogue, Function, Gate, Glu};
use dipper_ops::{Result, Tensor};

use crate::Gpu;
use crate::kernel::Argument::{Number, ReadWords, Word, WriteWords};
use crate::kernel::{Kernel, Named};
use crate::launch::Grid;

/// The function that applies an [`Update`].
pub const UPDATE: &str = include_str!("update.wgsl");
static KERNEL: Kernel = Kernel { entry: "elementwise", sources: &[UPDATE, include_str!("elementwise.wgsl")] };

/// How a new value changes an old one.
#[derive(Clone, Copy)]
pub enum Update {
    /// `new`, bit for bit.
    Store,
    /// `0`
    Clear,
    /// `factor · new`
    Scale(f32),
    /// `old + factor · new`
    Add(f32),
    /// `old · sigmoid(new)`
    Gate,
    /// `activation(old, new)`
    Activate(Activation),
    /// `function(old)`
    Apply(Function),
    /// `old`, but no further from 0 than this.
    Clamp(f32),
}

impl From<Epilogue> for Update {
    fn from(epilogue: Epilogue) -> Self {
        match epilogue {
            Epilogue::Store => Self::Store,
            Epilogue::Scale(factor) => Self::Scale(factor),
            Epilogue::Accumulate => Self::Add(1.0),
        }
    }
}

impl Update {
    /// The arguments that [`UPDATE`] needs.
    pub fn arguments(self) -> [Named<'static>; 3] {
        let (kind, factor, second_factor) = match self {
            Self::Store => (0, 0.0, 0.0),
            Self::Clear => (1, 0.0, 0.0),
            Self::Scale(factor) => (2, factor, 0.0),
            Self::Add(factor) => (3, factor, 0.0),
            Self::Gate => (4, 0.0, 0.0),
            Self::Activate(Activation::Silu) => (5, 0.0, 0.0),
            Self::Activate(Activation::Situ { gate_cap, up_cap }) => (6, gate_cap, up_cap),
            Self::Activate(Activation::GeluTanh) => (7, 0.0, 0.0),
            Self::Apply(Function::Silu) => (8, 0.0, 0.0),
            Self::Apply(Function::Gelu) => (9, 0.0, 0.0),
            Self::Apply(Function::GeluTanh) => (10, 0.0, 0.0),
            Self::Clamp(limit) => (11, limit, 0.0),
        };
        [("update", Word(kind)), ("factor", Number(factor)), ("second_factor", Number(second_factor))]
    }
}

pub fn activate(gpu: &mut Gpu, activate: &Activate) -> Result<()> {
    apply(gpu, Update::Apply(activate.function), None, activate.target)
}

pub fn add(gpu: &mut Gpu, add: &Add) -> Result<()> {
    apply(gpu, Update::Add(add.scale), Some(add.input), add.target)
}

pub fn clamp(gpu: &mut Gpu, clamp: &Clamp) -> Result<()> {
    apply(gpu, Update::Clamp(clamp.limit), None, clamp.target)
}

pub fn clear(gpu: &mut Gpu, clear: &Clear) -> Result<()> {
    apply(gpu, Update::Clear, None, clear.target)
}

pub fn duplicate(gpu: &mut Gpu, duplicate: &Duplicate) -> Result<()> {
    apply(gpu, Update::Store, Some(duplicate.input), duplicate.output)
}

pub fn gate(gpu: &mut Gpu, gate: &Gate) -> Result<()> {
    apply(gpu, Update::Gate, Some(gate.gate), gate.target)
}

pub fn glu(gpu: &mut Gpu, glu: &Glu) -> Result<()> {
    apply(gpu, Update::Activate(glu.activation), Some(glu.up), glu.gate)
}

fn apply(gpu: &mut Gpu, update: Update, input: Option<Tensor>, output: Tensor) -> Result<()> {
    let flat = |tensor: Tensor| tensor.view(tensor.size(), 1);
    for batch in gpu.batches(output.size(), usize::MAX, &[output]) {
        let arguments = [
            ("input", ReadWords(input.map_or(gpu.unused, |input| batch.of(flat(input))))),
            ("output", WriteWords(batch.of(flat(output)))),
            ("count", Word(batch.rows.len())),
        ];
        gpu.launch(&KERNEL, Grid::covering(batch.rows.len()), &[&arguments, &update.arguments()])?;
    }
    Ok(())
}
