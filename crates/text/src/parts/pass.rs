//! What a part works with while it runs.

use std::cell::RefCell;
use std::ops::Range;

use dipper_ops::operations::{self, Linear, Norm, Rotate};
use dipper_ops::{Backend, Operation, Tensor};
use dipper_stream::{Held, StackId, VectorId};

use super::Rotation;
use crate::Result;
use crate::model::Scratch;

/// One unit's turn in a step.
pub(crate) struct Pass<'a> {
    pub backend: &'a mut dyn Backend,
    pub weights: &'a Held,
    pub scratch: &'a Scratch,
    /// `T`
    pub rows: usize,
}

/// What a sequence keeps for a layer, in the shapes of the layer's [`StateShape`](dipper_stream::StateShape).
#[derive(Debug, Default)]
pub(crate) struct State {
    pub fixed: Vec<Tensor>,
    pub caches: Vec<Tensor>,
}

/// One sequence's part of a step, or of that the part up to a position at which its state is copied.
pub(crate) struct Span<'a> {
    /// Its rows in the step.
    pub rows: Range<usize>,
    /// The positions of those rows in the sequence.
    pub positions: Range<usize>,
    pub state: &'a State,
    /// Where the state's fixed tensors are appended after these rows.
    pub copy: Option<&'a RefCell<Vec<f32>>>,
    /// Whether these are the sequence's last rows.
    pub is_last: bool,
}

impl Span<'_> {
    /// This sequence's rows of a tensor `[T, width]`.
    pub fn of(&self, tensor: Tensor) -> Tensor {
        tensor.slice(self.rows.clone())
    }

    /// The part of a cache that this step writes.
    pub fn new_entries(&self, cache: usize) -> Tensor {
        self.state.caches[cache].slice(self.positions.clone())
    }

    /// A cache up to this step's last position.
    pub fn entries(&self, cache: usize) -> Tensor {
        self.state.caches[cache].slice(0..self.positions.end)
    }
}

/// Reads tensors onto the end of `values`.
pub(crate) fn append(
    tensors: impl Iterator<Item = Tensor>,
    backend: &mut dyn Backend,
    values: &mut Vec<f32>,
) -> Result<()> {
    for tensor in tensors.filter(|tensor| tensor.size() > 0) {
        let start = values.len();
        values.resize(start + tensor.size(), 0.0);
        backend.read(tensor, &mut values[start..])?;
    }
    Ok(())
}

/// A matrix, and perhaps a bias.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dense {
    pub matrix: StackId,
    pub bias: Option<VectorId>,
}

/// A projection by one matrix, or by two through a narrow middle.
#[derive(Debug)]
pub(crate) enum Projection {
    Full(StackId),
    LowRank(StackId, StackId),
}

impl Pass<'_> {
    pub fn record(&mut self, arguments: impl Into<Operation>) -> Result<()> {
        Ok(self.backend.record(arguments)?)
    }

    /// Has `mix` take each span's rows into its state, and makes the copies that are due between them.
    pub fn for_each(&mut self, spans: &[Span], mut mix: impl FnMut(&mut Self, &Span) -> Result<()>) -> Result<()> {
        for span in spans {
            mix(self, span)?;
            if let Some(copy) = span.copy {
                append(span.state.fixed.iter().copied(), self.backend, &mut copy.borrow_mut())?;
            }
        }
        Ok(())
    }

    /// Tensors `[T, width]` in distinct buffers, which the next part will overwrite.
    pub fn work<const COUNT: usize>(&self, widths: [usize; COUNT]) -> [Tensor; COUNT] {
        self.scratch.work(self.rows, widths)
    }

    /// Multiplies `input` by a matrix. The result, `[T, the matrix's rows]`, is put at the start of `room`.
    pub fn linear(&mut self, input: Tensor, matrix: StackId, room: Tensor) -> Result<Tensor> {
        let weights = self.weights[matrix];
        let output = room.view(input.rows(), weights.rows);
        self.record(Linear::new(input, weights, output)).map(|()| output)
    }

    /// The same with a bias, if there is one.
    pub fn dense(&mut self, input: Tensor, Dense { matrix, bias }: Dense, room: Tensor) -> Result<Tensor> {
        let (weights, bias) = (self.weights[matrix], bias.map(|bias| self.weights[bias]));
        let output = room.view(input.rows(), weights.rows);
        self.record(operations::Projection { weights, bias }.apply(input, output)).map(|()| output)
    }

    /// The same for a [`Projection`], which may use `middle`.
    pub fn project(&mut self, input: Tensor, projection: &Projection, middle: Tensor, room: Tensor) -> Result<Tensor> {
        match *projection {
            Projection::Full(matrix) => self.linear(input, matrix, room),
            Projection::LowRank(down, up) => {
                let middle = self.linear(input, down, middle)?;
                self.linear(middle, up, room)
            }
        }
    }

    /// Turns each head of `target` `[T, H · head_width]`, from its channel `first` on, by its row's angles.
    pub fn rotate(&mut self, target: Tensor, head_width: usize, first: usize, rotation: Rotation) -> Result<()> {
        let (angles, interleaved) = (self.scratch.angles.slice(0..self.rows), rotation == Rotation::Interleaved);
        self.record(Rotate { angles, head_width, first, interleaved, target })
    }

    /// Normalises `input` into the start of `room`.
    pub fn norm(&mut self, input: Tensor, weight: VectorId, epsilon: f32, room: Tensor) -> Result<Tensor> {
        let output = room.view(input.rows(), input.width());
        self.record(Norm { input, weight: self.weights[weight], epsilon, output }).map(|()| output)
    }
}
