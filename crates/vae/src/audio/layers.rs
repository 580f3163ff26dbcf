//! The layers of both audio networks: convolutions with weight norm, and periodic activations.

use dipper_checkpoint::Dtype;
use dipper_network::{Dense, Result, UnitBuilder};
use dipper_ops::math::exp;
use dipper_ops::operations::{AddBias, Axis, Snake};
use dipper_stream::{Rounding, StackId, StackSpec, VectorId, VectorSpec};

use super::config::AudioConfig;
use crate::signal::{Cost, Kernel, Signal, Workspace};

/// Keeps an activation's amplitude finite.
const TINY: f32 = 1e-9;

pub fn unit(config: &AudioConfig, prefix: impl Into<String>) -> UnitBuilder {
    UnitBuilder { has_folded_norms: config.has_folded_norms, ..UnitBuilder::new(prefix, Dtype::F32, Rounding::Never) }
}

/// The way of a kernel that keeps a signal's length.
pub fn centred(taps: usize, dilation: usize) -> Axis {
    Axis { taps, dilation, padding: [dilation * (taps - 1) / 2; 2], ..Axis::pointwise(1) }
}

/// A convolution with weight norm and a bias.
pub fn convolution(unit: &mut UnitBuilder, name: &str, channels: [usize; 2], axis: Axis) -> Kernel {
    let mut kernel = unbiased_convolution(unit, name, channels, axis);
    kernel.layer.bias = Some((unit.vector(&format!("{name}.bias"), channels[1]), 0));
    kernel
}

/// The same without a bias.
pub fn unbiased_convolution(unit: &mut UnitBuilder, name: &str, channels: [usize; 2], axis: Axis) -> Kernel {
    let [inputs, outputs] = channels;
    let matrix = weight_norm(unit, name, [outputs, inputs, axis.taps], [outputs, inputs * axis.taps], |kernel| kernel);
    along_time(matrix, channels, axis)
}

fn along_time(matrix: StackId, channels: [usize; 2], axis: Axis) -> Kernel {
    Kernel { layer: Dense { matrix, bias: None }, channels, axes: [Axis::pointwise(1), Axis::pointwise(1), axis] }
}

/// The matrix that `arrange` makes of `W[i] = g[i] · v[i] / ‖v[i]‖`, where `v` has `shape`.
fn weight_norm(
    unit: &mut UnitBuilder,
    name: &str,
    shape: [usize; 3],
    [rows, columns]: [usize; 2],
    arrange: impl Fn(Vec<f32>) -> Vec<f32> + Send + Sync + 'static,
) -> StackId {
    let whole_name = format!("{}{name}", unit.prefix);
    if unit.has_folded_norms {
        let sources = vec![unit.demand(&format!("{name}.weight"), &shape)];
        let arranged =
            StackSpec::derived(whole_name, sources, rows, columns, move |sources| arrange(sources[0].clone()));
        return unit.unit.add_stack(arranged);
    }
    let sources = vec![
        unit.demand(&format!("{name}.weight_g"), &[shape[0], 1, 1]),
        unit.demand(&format!("{name}.weight_v"), &shape),
    ];
    unit.unit.add_stack(StackSpec::derived(whole_name, sources, rows, columns, move |sources| {
        let mut kernel = sources[1].clone();
        for (direction, gain) in kernel.chunks_mut(shape[1] * shape[2]).zip(&sources[0]) {
            let length = direction.iter().map(|value| f64::from(*value) * f64::from(*value)).sum::<f64>().sqrt();
            let factor = (f64::from(*gain) / length) as f32;
            direction.iter_mut().for_each(|value| *value *= factor);
        }
        arrange(kernel)
    }))
}

/// A transposed convolution, `y[o, rate · n + k − padding] += W[c, o, k] · x[c, n]`.
///
/// It is held as an ordinary one with `rate` times the outputs, which makes all of a position's samples at once.
pub struct Upsampler {
    kernel: Kernel,
    rate: usize,
    bias: VectorId,
}

impl Upsampler {
    pub fn new(unit: &mut UnitBuilder, name: &str, [inputs, outputs]: [usize; 2], rate: usize, taps: usize) -> Self {
        let padding = (taps - rate) / 2;
        // A position's samples hear so many inputs on either side of its own.
        let reach = padding.div_ceil(rate);
        let axis = centred(2 * reach + 1, 1);
        let [rows, columns] = [rate * outputs, inputs * axis.taps];
        let matrix = weight_norm(unit, name, [inputs, outputs, taps], [rows, columns], move |stored| {
            let weight = |index: usize| {
                let (row, column) = (index / columns, index % columns);
                let (sample, output, input, seen) =
                    (row / outputs, row % outputs, column / axis.taps, column % axis.taps);
                let tap = (sample + padding + rate * reach).checked_sub(rate * seen).filter(|tap| *tap < taps);
                tap.map_or(0.0, |tap| stored[(input * outputs + output) * taps + tap])
            };
            (0..rows * columns).map(weight).collect()
        });
        Self {
            kernel: along_time(matrix, [inputs, rows], axis),
            rate,
            bias: unit.vector(&format!("{name}.bias"), outputs),
        }
    }

    pub fn apply(&self, space: &mut Workspace, input: Signal) -> Result<Signal> {
        let output = self.kernel.apply(space, input)?.spread(self.rate);
        space.record(AddBias { bias: space.held()[self.bias], target: output.tensor })?;
        Ok(output)
    }

    pub fn follow(&self, cost: &mut Cost) {
        cost.follow([&self.kernel]);
        cost.extent[2] *= self.rate;
    }
}

/// The weights of a [`Snake`].
pub struct Periodic {
    frequencies: VectorId,
    amplitudes: VectorId,
    filters: Option<[VectorId; 2]>,
}

impl Periodic {
    /// The encoder's: `x + sin²(α · x) / α`.
    pub fn plain(unit: &mut UnitBuilder, name: &str, channels: usize) -> Self {
        let alpha = VectorSpec::new(unit.demand(&format!("{name}.alpha"), &[1, channels, 1]), [1, channels]);
        Self {
            frequencies: unit.unit.add_vector(alpha.clone()),
            amplitudes: unit.unit.add_vector(alpha.mapped(|alpha| 1.0 / (alpha + TINY))),
            filters: None,
        }
    }

    /// The decoder's: `x + sin²(exp(α) · x) / exp(β)`, at twice the rate.
    pub fn anti_aliased(unit: &mut UnitBuilder, name: &str, channels: usize) -> Self {
        let vector = |part: &str, shape: &[usize]| {
            VectorSpec::new(unit.demand(&format!("{name}.{part}"), shape), [1, shape.iter().product()])
        };
        let [alpha, beta] = ["act.alpha", "act.beta"].map(|part| vector(part, &[channels]));
        let filters = ["upsample.filter", "downsample.lowpass.filter"].map(|part| vector(part, &[1, 1, Snake::TAPS]));
        Self {
            frequencies: unit.unit.add_vector(alpha.mapped(exp)),
            amplitudes: unit.unit.add_vector(beta.mapped(|beta| 1.0 / (exp(beta) + TINY))),
            filters: Some(filters.map(|filter| unit.unit.add_vector(filter))),
        }
    }

    pub fn apply(&self, space: &mut Workspace, input: Signal) -> Result<Signal> {
        space.map(input, |held, input, output| Snake {
            input,
            frequencies: held[self.frequencies],
            amplitudes: held[self.amplitudes],
            filters: self.filters.map(|ids| ids.map(|id| held[id])),
            output,
        })
    }
}

/// `kernel(activation(x))`
pub struct Activated {
    pub activation: Periodic,
    pub kernel: Kernel,
}

impl Activated {
    pub fn apply(&self, space: &mut Workspace, input: Signal) -> Result<Signal> {
        self.activation.apply(space, input).and_then(|activated| self.kernel.apply(space, activated))
    }
}

/// Steps of `x += second(first(x))`.
pub struct Residuals(pub Vec<[Activated; 2]>);

impl Residuals {
    /// Leaves clones of `signal` as they are, and shows `watch` each step's first activation.
    pub fn apply(
        &self,
        space: &mut Workspace,
        mut signal: Signal,
        watch: impl Fn(&mut Workspace, usize, &Signal) -> Result<()>,
    ) -> Result<Signal> {
        for (step, [first, second]) in self.0.iter().enumerate() {
            let activated = first.activation.apply(space, signal.clone())?;
            watch(space, step, &activated)?;
            let inner = first.kernel.apply(space, activated)?;
            let update = second.apply(space, inner)?;
            signal = space.add(update, signal)?;
        }
        Ok(signal)
    }

    pub fn follow(&self, cost: &mut Cost) {
        cost.follow(self.0.iter().flatten().map(|half| &half.kernel));
    }
}
