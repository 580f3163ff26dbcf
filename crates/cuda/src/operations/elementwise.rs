//! Operations that treat each value on its own.

use dipper_ops::operations::{
    Activate, Activation, Add, AddBias, Clamp, Clear, Duplicate, Function, Gate, GatedAdd, Glu,
};
use dipper_ops::{Result, Tensor};

use super::activation_bytes;
use super::rows::pack;
use crate::Cuda;
use crate::kernel::Argument::{Constant, Long, Number, Optional, Value, Word, Words, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static ELEMENTWISE: Kernel = Kernel { entry: "elementwise", sources: &[include_str!("elementwise.cu")] };

/// `Kind` in the kernel.
#[derive(Clone, Copy)]
enum Kind {
    Add,
    AddBias,
    Clamp,
    Clear,
    Duplicate,
    Gate,
    GatedAdd,
    Glu,
    Silu,
    Gelu,
    GeluTanh,
}

/// What a target's values may be combined with.
#[derive(Default)]
struct Operands {
    /// Of the target's shape.
    input: Option<Tensor>,
    /// Of the target's width. Each row takes the entry of its choice, or the first.
    table: Option<Tensor>,
    choices: Option<Tensor>,
    scale: f32,
    activation: Option<Activation>,
}

impl From<Tensor> for Operands {
    fn from(input: Tensor) -> Self {
        Self { input: Some(input), ..Self::default() }
    }
}

fn update(cuda: &mut Cuda, kind: Kind, target: Tensor, operands: Operands) -> Result<()> {
    let Operands { input, table, choices, scale, activation } = operands;
    let width = table.map_or(0, |_| target.width());
    let pack = pack(cuda, [target].into_iter().chain(input).chain(table), &[target.size(), width]);
    let activation = activation_bytes(activation.unwrap_or(Activation::Silu));
    let arguments = [
        ("KIND", Constant(kind as usize)),
        ("PACK", Constant(pack)),
        ("target", Write(target)),
        ("input", Optional(input)),
        ("table", Optional(table)),
        ("choices", Words(choices)),
        ("size", Long(target.size())),
        ("width", Word(width)),
        ("scale", Number(scale)),
        ("activation", Value("Activation", 4, &activation)),
    ];
    cuda.launch(&ELEMENTWISE, Grid::covering(target.size() / pack), &[&arguments])
}

pub fn activate(cuda: &mut Cuda, &Activate { function, target }: &Activate) -> Result<()> {
    let kind = match function {
        Function::Silu => Kind::Silu,
        Function::Gelu => Kind::Gelu,
        Function::GeluTanh => Kind::GeluTanh,
    };
    update(cuda, kind, target, Operands::default())
}

pub fn add(cuda: &mut Cuda, &Add { input, scale, target }: &Add) -> Result<()> {
    update(cuda, Kind::Add, target, Operands { scale, ..input.into() })
}

pub fn add_bias(cuda: &mut Cuda, &AddBias { bias, target }: &AddBias) -> Result<()> {
    update(cuda, Kind::AddBias, target, Operands { table: Some(bias), ..Operands::default() })
}

pub fn clamp(cuda: &mut Cuda, &Clamp { limit, target }: &Clamp) -> Result<()> {
    update(cuda, Kind::Clamp, target, Operands { scale: limit, ..Operands::default() })
}

pub fn clear(cuda: &mut Cuda, &Clear { target }: &Clear) -> Result<()> {
    update(cuda, Kind::Clear, target, Operands::default())
}

pub fn duplicate(cuda: &mut Cuda, &Duplicate { input, output }: &Duplicate) -> Result<()> {
    update(cuda, Kind::Duplicate, output, input.into())
}

pub fn gate(cuda: &mut Cuda, &Gate { gate, target }: &Gate) -> Result<()> {
    update(cuda, Kind::Gate, target, gate.into())
}

pub fn gated_add(cuda: &mut Cuda, &GatedAdd { input, gates, target }: &GatedAdd) -> Result<()> {
    update(cuda, Kind::GatedAdd, target, Operands { table: Some(gates.table), choices: gates.choices, ..input.into() })
}

pub fn glu(cuda: &mut Cuda, &Glu { gate, up, activation }: &Glu) -> Result<()> {
    update(cuda, Kind::Glu, gate, Operands { activation: Some(activation), ..up.into() })
}
