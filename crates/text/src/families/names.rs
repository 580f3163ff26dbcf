//! Asks for a unit's tensors by their names under a prefix.

use dipper_checkpoint::Dtype;
use dipper_stream::{Demand, Rounding, StackId, StackSpec, Unit, VectorId, VectorSpec};

use crate::parts::Dense;

pub(super) struct Names {
    prefix: String,
    pub unit: Unit,
}

impl Names {
    pub fn new(prefix: String) -> Self {
        Self { prefix, unit: Unit::default() }
    }

    /// Describes the matrix `NAME.weight`, without asking for it yet.
    pub fn spec(&self, name: &str, rows: usize, columns: usize, rounding: Rounding) -> StackSpec {
        StackSpec::whole(format!("{}{name}", self.prefix), rows, columns, rounding)
    }

    /// The matrix `NAME.weight`, which may be quantised as far as `rounding`.
    pub fn rounded(&mut self, name: &str, rows: usize, columns: usize, rounding: Rounding) -> StackId {
        self.unit.add_stack(self.spec(name, rows, columns, rounding))
    }

    /// A large matrix, which may be quantised.
    pub fn matrix(&mut self, name: &str, rows: usize, columns: usize) -> StackId {
        self.rounded(name, rows, columns, Rounding::Any)
    }

    /// A large matrix, with `NAME.bias` if it `is_biased`.
    pub fn dense(&mut self, name: &str, rows: usize, columns: usize, is_biased: bool) -> Dense {
        let bias = is_biased.then(|| self.vector(&format!("{name}.bias"), Dtype::BF16, &[rows]));
        Dense { matrix: self.matrix(name, rows, columns), bias }
    }

    /// A small or sensitive matrix, which stays as stored.
    pub fn precise_matrix(&mut self, name: &str, rows: usize, columns: usize) -> StackId {
        self.rounded(name, rows, columns, Rounding::Never)
    }

    /// Describes a small tensor by its full name, without asking for it yet.
    pub fn vector_spec(&self, name: &str, dtype: Dtype, shape: &[usize]) -> VectorSpec {
        let (width, rows) = shape.split_last().map_or((1, 1), |(width, rest)| (*width, rest.iter().product()));
        let tensor = Demand { name: format!("{}{name}", self.prefix), dtype, shape: shape.to_vec() };
        VectorSpec::new(tensor, [rows, width])
    }

    /// A small tensor by its full name.
    pub fn vector(&mut self, name: &str, dtype: Dtype, shape: &[usize]) -> VectorId {
        self.unit.add_vector(self.vector_spec(name, dtype, shape))
    }

    /// A norm's `NAME.weight`.
    pub fn norm(&mut self, name: &str, width: usize) -> VectorId {
        self.vector(&format!("{name}.weight"), Dtype::BF16, &[width])
    }
}
