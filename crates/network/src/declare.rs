//! How a network asks for the weights of its layers, and finds them again once they are on a device.

use dipper_checkpoint::Dtype;
use dipper_ops::operations::{Normalisation, Projection};
use dipper_stream::{Demand, Held, Rounding, StackId, StackSpec, Unit, VectorId, VectorSpec};

/// A linear layer or a convolution's kernel.
#[derive(Clone, Copy, Debug)]
pub struct Dense {
    /// The matrix.
    pub matrix: StackId,
    /// A vector, and which of its rows is the bias.
    pub bias: Option<(VectorId, usize)>,
}

impl Dense {
    /// The layer on the device that holds its unit.
    pub fn bind(self, held: &Held) -> Projection {
        Projection { weights: held[self.matrix], bias: self.bias.map(|(id, row)| held[id].slice(row..row + 1)) }
    }
}

/// An RMS norm or a layer norm.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    weight: VectorId,
    bias: Option<VectorId>,
    epsilon: f32,
}

impl Norm {
    /// The norm on the device that holds its unit.
    pub fn bind(self, held: &Held) -> Normalisation {
        Normalisation { weight: held[self.weight], bias: self.bias.map(|id| held[id]), epsilon: self.epsilon }
    }
}

/// A unit in the making. Layers are named without `.weight` and `.bias`.
pub struct UnitBuilder {
    /// What has been asked for.
    pub unit: Unit,
    /// What the next names begin with.
    pub prefix: String,
    /// The released type of the next tensors.
    pub dtype: Dtype,
    /// How far the next matrices may be rounded.
    pub rounding: Rounding,
    /// Whether kernels with weight norm are stored as one tensor, with the norm applied.
    pub has_folded_norms: bool,
}

impl UnitBuilder {
    /// An empty unit.
    pub fn new(prefix: impl Into<String>, dtype: Dtype, rounding: Rounding) -> Self {
        Self { unit: Unit::default(), prefix: prefix.into(), dtype, rounding, has_folded_norms: false }
    }

    /// A tensor by its whole name after the prefix.
    pub fn demand(&self, name: &str, shape: &[usize]) -> Demand {
        Demand::new(format!("{}{name}", self.prefix), self.dtype, shape)
    }

    /// A tensor `[width]` by its whole name after the prefix, held as one row.
    pub fn vector(&mut self, name: &str, width: usize) -> VectorId {
        self.unit.add_vector(VectorSpec::new(self.demand(name, &[width]), [1, width]))
    }

    /// A layer without a bias. The first dimension of `shape` is its outputs.
    pub fn linear(&mut self, name: &str, shape: &[usize]) -> Dense {
        let [layer] = self.stacked(name, shape, false);
        layer
    }

    /// A layer with a bias.
    pub fn affine(&mut self, name: &str, shape: &[usize]) -> Dense {
        let [layer] = self.stacked(name, shape, true);
        layer
    }

    /// `N` alike layers that share a tensor of `shape`, one after the other.
    pub fn stacked<const N: usize>(&mut self, name: &str, shape: &[usize], biased: bool) -> [Dense; N] {
        let rows = shape[0] / N;
        let bias = VectorSpec::new(self.demand(&format!("{name}.bias"), &shape[..1]), [N, rows]);
        let bias = biased.then(|| self.unit.add_vector(bias));
        let whole = StackSpec::flattened(format!("{}{name}", self.prefix), shape, self.rounding).stored_as(self.dtype);
        std::array::from_fn(|index| Dense {
            matrix: self.unit.add_stack(whole.clone().cut(index * rows, rows)),
            bias: bias.map(|id| (id, index)),
        })
    }

    /// An RMS norm.
    pub fn rms_norm(&mut self, name: &str, width: usize, epsilon: f32) -> Norm {
        Norm { weight: self.vector(&format!("{name}.weight"), width), bias: None, epsilon }
    }

    /// A layer norm.
    pub fn layer_norm(&mut self, name: &str, width: usize, epsilon: f32) -> Norm {
        Norm { bias: Some(self.vector(&format!("{name}.bias"), width)), ..self.rms_norm(name, width, epsilon) }
    }
}
