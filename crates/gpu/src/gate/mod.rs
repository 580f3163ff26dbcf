//! Decides which of a device's optional kernels are used.
//!
//! A device offers them by its capabilities. Each family is then tried on that device, and admitted only if it
//! compiles, matches the reference, and is faster than what would run without it.

pub mod probes;
mod race;

use dipper_ops::{Arithmetic, Error, Format, Result, cases};

pub use race::race;

use crate::Gpu;
use crate::cooperative::Matrices;
use crate::operations::Multiplier;

/// The kernels beyond those that every device has.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// The cooperative matrices for BF16 products and attention.
    pub matrices: Option<Matrices>,
    pub int8_matrices: Option<Multiplier>,
    pub bf16_tensors: Option<Multiplier>,
    pub int8_tensors: Option<Multiplier>,
}

/// Measures the seconds of a product in a format, without a family and with it.
pub type Clock<'a> = &'a dyn Fn(&mut Gpu, Format, [Extras; 2]) -> Result<[f64; 2]>;

/// The seconds of a product without a family and with it, or why it did not get that far.
type Verdict = std::result::Result<[f64; 2], String>;

/// How a family of optional kernels did on this device.
#[derive(Clone, Debug)]
pub struct Trial {
    /// What the kernels are called.
    pub name: String,
    /// The seconds of a product without them and with them, or why they did not get that far.
    pub seconds: Verdict,
}

impl Trial {
    /// Why the kernels are not used, if they are not.
    pub fn refusal(&self) -> Option<&str> {
        match &self.seconds {
            Ok([without, with]) => (with >= without).then_some("they are no faster"),
            Err(reason) => Some(reason),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Matrices,
    Int8Matrices,
    Bf16Tensors,
    Int8Tensors,
}

impl Family {
    /// Later ones must beat the earlier ones that were admitted.
    const ALL: [Self; 4] = [Self::Matrices, Self::Int8Matrices, Self::Bf16Tensors, Self::Int8Tensors];

    /// Its name and `extras` with it, if it is offered.
    fn join(self, extras: Extras, offered: Extras) -> Option<(String, Extras)> {
        Some(match self {
            Self::Matrices => {
                let name = format!("{0}×{0} cooperative matrices in FP16", offered.matrices?.tile);
                (name, Extras { matrices: offered.matrices, ..extras })
            }
            Self::Int8Matrices => (
                "cooperative matrices for int8".into(),
                Extras { int8_matrices: Some(offered.int8_matrices?), ..extras },
            ),
            Self::Bf16Tensors => {
                ("TensorOps for BF16".into(), Extras { bf16_tensors: Some(offered.bf16_tensors?), ..extras })
            }
            Self::Int8Tensors => {
                ("TensorOps for int8".into(), Extras { int8_tensors: Some(offered.int8_tensors?), ..extras })
            }
        })
    }

    fn format(self) -> Format {
        match self {
            Self::Matrices | Self::Bf16Tensors => Format::Bf16,
            Self::Int8Matrices | Self::Int8Tensors => Format::Int8Rows,
        }
    }

    /// Compiles and runs each of its kernels on a small case.
    fn matches_reference(self, gpu: &mut Gpu) -> Result<bool> {
        if self == Self::Matrices {
            let mut cases = cases::probes().into_iter();
            return cases.try_fold(true, |passed, case| Ok(passed && case.check(gpu, Arithmetic::Fast)?.passed()));
        }
        probes::all(self.format()).into_iter().try_fold(true, |passed, probe| Ok(passed && probe.check(gpu)?.passed()))
    }

    fn try_out(self, gpu: &mut Gpu, [without, with]: [Extras; 2], clock: Clock) -> Verdict {
        let reason = |error| if let Error::Failed(reason) = error { reason } else { error.to_string() };
        gpu.limits.extras = with;
        if !self.matches_reference(gpu).map_err(reason)? {
            return Err("they differ from the reference".into());
        }
        clock(gpu, self.format(), [without, with]).map_err(reason)
    }
}

/// Opens a device, whose limits hold the extras that it offers, and leaves it those that are admitted.
pub fn admit(open: impl Fn() -> Result<Gpu>, clock: Clock) -> Result<Gpu> {
    let mut gpu = open()?;
    let (offered, mut admitted) = (gpu.limits.extras, Extras::default());
    let (mut trials, mut sound) = (Vec::new(), Vec::new());
    for family in Family::ALL {
        let Some((name, with)) = family.join(admitted, offered) else { continue };
        let trial = Trial { name, seconds: family.try_out(&mut gpu, [admitted, with], clock) };
        if trial.seconds.is_ok() {
            sound.push(family);
        } else {
            // A kernel that was refused, or that went wrong, may have left the device unusable.
            drop(gpu);
            gpu = open()?;
        }
        if trial.refusal().is_none() {
            admitted = with;
        }
        trials.push(trial);
    }
    gpu.limits.extras = admitted;
    gpu.recorder.counters = Default::default();
    gpu.description.activation_bits =
        (admitted.matrices.is_some() || admitted.bf16_tensors.is_some()).then_some(crate::cooperative::BITS);
    gpu.description.fastest_eight_bit = int8_wins(&sound, gpu.limits.fast_dots).then_some(Format::Int8Rows);
    trials.append(&mut gpu.trials);
    gpu.description.description += &summary(&trials);
    gpu.trials = trials;
    Ok(gpu)
}

/// Whether int8 has faster units than BF16, given the families that match the reference. No timing has a say in this.
fn int8_wins(sound: &[Family], fast_dots: bool) -> bool {
    let has_bf16_units = sound.iter().any(|family| family.format() == Format::Bf16);
    sound.contains(&Family::Int8Tensors) || (fast_dots && !has_bf16_units)
}

/// The end of a device's description: the kernels in use, and why each of the others is not.
fn summary(trials: &[Trial]) -> String {
    let used: Vec<&str> = trials.iter().filter(|trial| trial.refusal().is_none()).map(|trial| &*trial.name).collect();
    let refused = trials.iter().filter_map(|trial| {
        let reason = trial.refusal()?.split_whitespace().take(30).collect::<Vec<_>>().join(" ");
        Some(format!("; no {}, since {reason}", trial.name))
    });
    let used = if used.is_empty() { "portable kernels".into() } else { used.join(", ") };
    format!(", {used}{}", refused.collect::<String>())
}
