//! Handles to what a back end holds.

use std::ops::Range;

use crate::{Error, Format, Matrix, Result};

/// Consecutive rows of 32-bit values (`f32`, or `u32` for ids) in one of a back end's buffers.
///
/// There are no strides, and a view cannot leave the tensor that it was made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    buffer: usize,
    start: usize,
    rows: usize,
    width: usize,
}

impl Tensor {
    /// The whole of a buffer that a back end has just allocated.
    pub fn new(buffer: usize, rows: usize, width: usize) -> Self {
        Self { buffer, start: 0, rows, width }
    }

    /// The back end's number for the buffer.
    pub fn buffer(self) -> usize {
        self.buffer
    }

    /// Where the tensor lies in its buffer, counted in values.
    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.size()
    }

    /// The number of rows.
    pub fn rows(self) -> usize {
        self.rows
    }

    /// The number of values in a row.
    pub fn width(self) -> usize {
        self.width
    }

    /// The number of values.
    pub fn size(self) -> usize {
        self.rows * self.width
    }

    /// `[rows, width]`.
    pub fn shape(self) -> [usize; 2] {
        [self.rows, self.width]
    }

    /// Some of the rows.
    pub fn slice(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows {rows:?} lie outside {self:?}");
        Self { start: self.start + rows.start * self.width, rows: rows.len(), ..self }
    }

    /// The first `rows * width` values, under that shape.
    pub fn view(self, rows: usize, width: usize) -> Self {
        assert!(rows * width <= self.size(), "[{rows}, {width}] does not fit in {self:?}");
        Self { rows, width, ..self }
    }
}

/// A stack of matrices of one shape and format that a back end has loaded: one projection, a layer's experts, or one
/// matrix for each head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Weights {
    /// The back end's number for the stack.
    pub id: usize,
    /// How the values are encoded.
    pub format: Format,
    /// The number of matrices.
    pub count: usize,
    /// The outputs of each matrix.
    pub rows: usize,
    /// The inputs of each matrix.
    pub columns: usize,
}

impl Weights {
    /// Describes `matrices`, which must be alike, as the stack `id`.
    pub fn describe(id: usize, matrices: &[Matrix]) -> Result<Self> {
        let kind = |matrix: &Matrix| (matrix.format(), matrix.rows(), matrix.columns());
        match matrices.first().map(kind) {
            Some(first @ (format, rows, columns)) if matrices.iter().all(|matrix| kind(matrix) == first) => {
                Ok(Self { id, format, count: matrices.len(), rows, columns })
            }
            _ => Err(Error::Arguments("a stack needs one or more matrices of one shape and format".into())),
        }
    }

    /// Refuses `matrices` unless they can take this stack's place.
    pub fn check_replacement(self, matrices: &[Matrix]) -> Result<()> {
        let other = Self::describe(self.id, matrices)?;
        if other == self { Ok(()) } else { Err(Error::Arguments(format!("{other:?} cannot replace {self:?}"))) }
    }

    /// The size of one matrix of the stack.
    pub fn matrix_bytes(self) -> usize {
        self.format.bytes(self.rows, self.columns)
    }
}
