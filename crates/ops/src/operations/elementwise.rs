//! Operations that treat each value on its own.

use super::Definition;
use crate::math::{gelu, gelu_tanh, sigmoid, silu, tanh};
use crate::{Store, Tensor};

/// `target += scale · input`, rounding the product first.
#[derive(Clone, Copy, Debug)]
pub struct Add {
    /// `[T, width]`
    pub input: Tensor,
    /// The factor of the input.
    pub scale: f32,
    /// `[T, width]`, updated.
    pub target: Tensor,
}

impl Definition for Add {
    fn fits(&self) -> bool {
        self.input.shape() == self.target.shape()
    }

    fn reference(&self, store: &Store) {
        for (target, input) in store.get_mut::<f32>(self.target).iter_mut().zip(&*store.get::<f32>(self.input)) {
            *target += self.scale * input;
        }
    }
}

/// `target = min(max(target, −limit), limit)`.
#[derive(Clone, Copy, Debug)]
pub struct Clamp {
    /// The largest size of a value; above 0.
    pub limit: f32,
    /// `[T, width]`, updated.
    pub target: Tensor,
}

impl Clamp {
    /// Clamps each value.
    #[inline(always)]
    pub fn apply(&self, values: &mut [f32]) {
        values.iter_mut().for_each(|value| *value = value.max(-self.limit).min(self.limit));
    }
}

impl Definition for Clamp {
    fn fits(&self) -> bool {
        self.limit > 0.0
    }

    fn reference(&self, store: &Store) {
        self.apply(&mut store.get_mut(self.target));
    }
}

/// `target = 0`: resets a state or a cache.
#[derive(Clone, Copy, Debug)]
pub struct Clear {
    /// Any shape.
    pub target: Tensor,
}

impl Definition for Clear {
    fn fits(&self) -> bool {
        true
    }

    fn reference(&self, store: &Store) {
        store.get_mut(self.target).fill(0u32);
    }
}

/// `output = input`, bit for bit: writes a cache, or saves a state.
#[derive(Clone, Copy, Debug)]
pub struct Duplicate {
    /// `[T, width]`
    pub input: Tensor,
    /// `[T, width]`
    pub output: Tensor,
}

impl Definition for Duplicate {
    fn fits(&self) -> bool {
        self.input.shape() == self.output.shape()
    }

    fn reference(&self, store: &Store) {
        store.get_mut::<u32>(self.output).copy_from_slice(&store.get(self.input));
    }
}

/// `target *= sigmoid(gate)`.
#[derive(Clone, Copy, Debug)]
pub struct Gate {
    /// `[T, width]`
    pub gate: Tensor,
    /// `[T, width]`, updated.
    pub target: Tensor,
}

impl Definition for Gate {
    fn fits(&self) -> bool {
        self.gate.shape() == self.target.shape()
    }

    fn reference(&self, store: &Store) {
        for (target, gate) in store.get_mut::<f32>(self.target).iter_mut().zip(&*store.get::<f32>(self.gate)) {
            *target *= sigmoid(*gate);
        }
    }
}

/// How a gated feed-forward block joins its two projections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) · up`
    Silu,
    /// `gelu_tanh(gate) · up`
    GeluTanh,
    /// Kimi K3's SiTU: `a·tanh(gate / a) · sigmoid(gate) · b·tanh(up / b)`, which caps both factors.
    Situ {
        /// `a`
        gate_cap: f32,
        /// `b`
        up_cap: f32,
    },
}

impl Activation {
    /// Replaces each value of `gate` by its activation with the same value of `up`.
    #[inline(always)]
    pub fn apply(self, gate: &mut [f32], up: &[f32]) {
        match self {
            Self::Silu => {
                for (gate, up) in gate.iter_mut().zip(up) {
                    *gate = silu(*gate) * up;
                }
            }
            Self::GeluTanh => {
                for (gate, up) in gate.iter_mut().zip(up) {
                    *gate = gelu_tanh(*gate) * up;
                }
            }
            Self::Situ { gate_cap, up_cap } => {
                for (gate, up) in gate.iter_mut().zip(up) {
                    *gate = gate_cap * tanh(*gate / gate_cap) * sigmoid(*gate) * (up_cap * tanh(up / up_cap));
                }
            }
        }
    }
}

/// `gate = activation(gate, up)`.
#[derive(Clone, Copy, Debug)]
pub struct Glu {
    /// `[T, width]`, updated.
    pub gate: Tensor,
    /// `[T, width]`
    pub up: Tensor,
    /// The function.
    pub activation: Activation,
}

impl Definition for Glu {
    fn fits(&self) -> bool {
        self.gate.shape() == self.up.shape()
    }

    fn reference(&self, store: &Store) {
        self.activation.apply(&mut store.get_mut(self.gate), &store.get(self.up));
    }
}

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    /// See [`silu`].
    Silu,
    /// See [`gelu`].
    Gelu,
    /// See [`gelu_tanh`].
    GeluTanh,
}

impl Function {
    /// Replaces each value by the function of it.
    #[inline(always)]
    pub fn apply(self, values: &mut [f32]) {
        for value in values {
            *value = match self {
                Self::Silu => silu(*value),
                Self::Gelu => gelu(*value),
                Self::GeluTanh => gelu_tanh(*value),
            };
        }
    }
}

/// `target = function(target)`.
#[derive(Clone, Copy, Debug)]
pub struct Activate {
    /// The function.
    pub function: Function,
    /// `[T, width]`, updated.
    pub target: Tensor,
}

impl Definition for Activate {
    fn fits(&self) -> bool {
        true
    }

    fn reference(&self, store: &Store) {
        self.function.apply(&mut store.get_mut(self.target));
    }
}
