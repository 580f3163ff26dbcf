//! Whether cooperative matrices are used, and what the device says about it.

use dipper_ops::Arithmetic::{Exact, Fast};
use dipper_ops::operations::{Attention, Linear};
use dipper_ops::{Backend, Format, random_values};

use super::{ANY_DEVICE, filled, open, open_within, options, random, random_weights, take_turn};
use crate::cooperative::Matrices;
use crate::gate::Extras;
use crate::operations::Multiplier;
use crate::{Gpu, Limits, Request, adapter};

fn matrices() -> Option<Matrices> {
    take_turn();
    adapter::open(ANY_DEVICE, false).unwrap().1.extras.matrices
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn only_fast_arithmetic_uses_them_and_only_if_allowed() {
    let expected = matrices().is_some();
    let device = open(Fast).device().clone();
    assert_eq!(device.activation_bits.is_some(), expected, "{}", device.description);
    assert!(device.description.contains(if expected { "cooperative matrices in FP16" } else { "portable kernels" }));
    for (arithmetic, portable) in [(Exact, false), (Fast, true)] {
        let gpu = Gpu::open(options(arithmetic), Request { portable, ..ANY_DEVICE }).unwrap();
        assert!(gpu.device().activation_bits.is_none() && gpu.device().description.ends_with("portable kernels"));
    }
}

/// A device that has none refuses the kernels. One that has them is told of a size that does not exist.
#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn a_device_that_fails_the_check_runs_the_portable_kernels_and_says_so() {
    let extras = Extras { matrices: Some(Matrices { tile: 4, subgroup: 8 }), ..Extras::default() };
    let gpu: &mut dyn Backend = &mut open_within(Fast, |limits| Limits { extras, ..limits });
    assert!(gpu.device().description.contains("portable kernels; no 4×4 cooperative matrices in FP16, since"));
    assert_eq!(gpu.device().activation_bits, None);
    let (input, weights) = (random(gpu, 64, 32, 1), random_weights(gpu, Format::Bf16, [1, 32, 32], 2));
    let output = gpu.allocate(64, 32).unwrap();
    gpu.record(Linear::new(input, weights, output)).unwrap();
    assert!(gpu.fetch(output).unwrap().iter().all(|value| value.is_normal()));
}

/// A device that has none can still tell whether their text is sound.
#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn those_for_int8_are_refused_only_by_a_device_that_has_none() {
    let own = matrices();
    for matrices in own.map_or([8, 16].map(|tile| Matrices { tile, subgroup: 32 }).to_vec(), |own| vec![own]) {
        let extras = Extras { int8_matrices: Some(Multiplier::cooperative(matrices)), ..Extras::default() };
        let gpu = open_within(Fast, |limits| Limits { extras, ..limits });
        let refusal = gpu.trials()[0].refusal();
        assert!(
            refusal.is_none_or(|reason| own.is_none() && !reason.contains("not valid WGSL")),
            "{}",
            refusal.unwrap()
        );
    }
}

/// A run stops at a latent that is not finite, so scaling must neither hide such a value nor hang on it.
#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn values_that_are_not_finite_reach_the_output() {
    let gpu: &mut dyn Backend = &mut open(Fast);
    let (sound, weights) = (random(gpu, 200, 64, 1), random_weights(gpu, Format::Bf16, [1, 64, 64], 2));
    let output = gpu.allocate(200, 64).unwrap();
    for fault in [f32::INFINITY, f32::NAN] {
        let mut values = random_values(200 * 64, 1.0, 3);
        values[150 * 64 + 5] = fault;
        let faulty = filled(gpu, 200, 64, bytemuck::cast_slice(&values));
        gpu.record(Linear::new(faulty, weights, output)).unwrap();
        let finite = gpu.fetch(output).unwrap().into_iter().map(f32::is_finite);
        assert!(finite.enumerate().all(|(index, finite)| finite == (index / 64 != 150)));
        for [query, keys, values] in [[faulty, sound, sound], [sound, faulty, sound], [sound, sound, faulty]] {
            gpu.record(Attention { query, keys, values, heads: 1, key_heads: 1, scale: 0.1, causal: false, output })
                .unwrap();
            assert!(!gpu.fetch(output).unwrap().iter().all(|value| value.is_finite()));
        }
    }
}
