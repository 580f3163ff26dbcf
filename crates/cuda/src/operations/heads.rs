//! Gathers, normalises and turns heads.

use dipper_ops::operations::Heads;
use dipper_ops::{Result, Tensor};

use super::rows::{ROWS, Team, pack};
use crate::Cuda;
use crate::kernel::Argument::{Number, Optional, Read, Word, Write};
use crate::kernel::Kernel;

static HEADS: Kernel = Kernel { entry: "gather_heads", sources: &[ROWS, include_str!("heads.cu")] };

pub fn record(cuda: &mut Cuda, operation: &Heads, exact: bool) -> Result<()> {
    let &Heads { input, first, stride, heads, norm, angles, output } = operation;
    let (width, pairs) = (operation.head_width(), angles.map_or(0, Tensor::width) / 2);
    let weight = norm.and_then(|norm| norm.weight);
    let tensors = [input, output].into_iter().chain(weight).chain(angles);
    let team = Team::new(width, pack(cuda, tensors, &[input.width(), first, stride, width, pairs]), exact);
    let arguments = [
        ("input", Read(input)),
        ("weight", Optional(weight)),
        ("angles", Optional(angles)),
        ("output", Write(output)),
        ("count", Word(input.rows() * heads)),
        ("heads", Word(heads)),
        ("input_width", Word(input.width())),
        ("first", Word(first)),
        ("stride", Word(stride)),
        ("width", Word(width)),
        ("pairs", Word(pairs)),
        ("normalises", Word(norm.is_some().into())),
        ("epsilon", Number(norm.map_or(0.0, |norm| norm.epsilon))),
    ];
    cuda.launch(&HEADS, team.grid(input.rows() * heads), &[&team.constants(), &arguments])
}
