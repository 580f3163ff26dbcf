//! Each fusion against its unfused form on the same device.

use dipper_ops::Arithmetic::Fast;
use dipper_ops::cases::Outcome;
use dipper_ops::operations::{Linear, ModulatedNorm, Modulation, Normalisation, Quantise};
use dipper_ops::{Backend, Error, Format, Operation, Reference, random_values};

use super::{bits, filled, open, open_within, random, random_weights};
use crate::gate::Extras;
use crate::gate::probes::{self, Sequel, one_by_one};
use crate::operations::run_fused;
use crate::{Gpu, Limits};

/// A compiler may merge either of a rotation's two products with their sum, which moves a result by one rounding.
const ROTATION_BOUND: f32 = 2.4e-7;

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn a_product_with_its_ending_is_one_kernel_and_gives_the_same_bits_but_for_the_rotation() {
    let mut gpu =
        open_within(Fast, |limits| Limits { extras: Extras { int8_tensors: None, ..limits.extras }, ..limits });
    for probe in probes::all(Format::Int8Rows) {
        let unfused = probe.results(&mut gpu, one_by_one).unwrap();
        gpu.counters().take();
        let fused = probe.results(&mut gpu, run_fused).unwrap();
        assert_eq!(gpu.counters().launches, 1, "{probe:?}");
        for (unfused, fused) in unfused.iter().zip(&fused) {
            let outcome =
                Outcome::compare(unfused, fused, if probe.sequel == Sequel::Heads { ROTATION_BOUND } else { 0.0 });
            assert!(outcome.passed(), "{probe:?}: {outcome:?}");
        }
    }
}

fn normalise_and_quantise(gpu: &mut dyn Backend, format: Format, width: usize) -> (ModulatedNorm, Quantise) {
    let (rows, choices) = (5, filled(gpu, 5, 1, &[0, 2, 1, 1, 0]));
    let [input, output, weight, shifts, scales] =
        [(rows, 1), (rows, 2), (1, 3), (3, 4), (3, 5)].map(|(rows, seed)| random(gpu, rows, width, seed));
    let norm = Normalisation { weight, bias: None, epsilon: 1e-5 };
    let modulation = Some(Modulation { choices, shifts, scales });
    let [codes, scales] = [width / 4, 1].map(|width| gpu.allocate(rows, width).unwrap());
    (ModulatedNorm { input, norm, modulation, output }, Quantise { input: output, format, span: width, codes, scales })
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn a_norm_with_its_quantiser_is_one_kernel_and_gives_the_same_bits() {
    let mut gpu = open(Fast);
    for (format, width) in [(Format::Int8Rows, 1100), (Format::Int8Rotated, 1280)] {
        let runs: [fn(&mut Gpu, &[Operation]) -> _; 2] = [one_by_one, run_fused];
        let [unfused, fused] = runs.map(|run| {
            let (norm, quantise) = normalise_and_quantise(&mut gpu, format, width);
            run(&mut gpu, &[norm.into(), quantise.into()]).unwrap();
            (gpu.counters().take().launches, [quantise.codes, quantise.scales].map(|tensor| bits(&mut gpu, tensor)))
        });
        assert_eq!((unfused.0, fused.0), (2, 1));
        assert_eq!(unfused.1, fused.1);
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn a_norm_that_a_projection_in_bf16_also_reads_is_stored() {
    let mut gpu = open(Fast);
    let (norm, quantise) = normalise_and_quantise(&mut gpu, Format::Int8Rows, 1100);
    let weights = random_weights(&mut gpu, Format::Bf16, [1, 4, 1100], 6);
    let (before, output) = (bits(&mut gpu, norm.output), gpu.allocate(5, 4).unwrap());
    run_fused(&mut gpu, &[norm.into(), quantise.into(), Linear::new(norm.output, weights, output).into()]).unwrap();
    assert_ne!(bits(&mut gpu, norm.output), before);
}

/// Each row holds a value that lies within a rounding of half a step, so its code shows the last bit of `1 / scale`.
#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn codes_at_the_edge_of_a_step_are_the_references() {
    let largest = random_values(1000, 1.0, 1);
    let values: Vec<f32> =
        largest.iter().flat_map(|size| [254.0, 253.0, 201.0, 131.0].map(|halves| size * halves)).collect();
    let quantised = |backend: &mut dyn Backend, format| {
        let input = filled(backend, largest.len(), 4, bytemuck::cast_slice(&values));
        let [codes, scales] = [(); 2].map(|()| backend.allocate(largest.len(), 1).unwrap());
        let recorded = backend.record(Quantise { input, format, span: 4, codes, scales });
        recorded.map(|()| [codes, scales].map(|tensor| bits(backend, tensor)))
    };
    let mut gpu = open(Fast);
    let expected = quantised(&mut Reference::default(), Format::Int8Rows).unwrap();
    assert!(quantised(&mut gpu, Format::Int8Rows).unwrap() == expected);
    assert!(matches!(quantised(&mut gpu, Format::Fp8Rows), Err(Error::Unsupported(_))));
}
