//! Which optional kernels are admitted, and what the device says about the others.
//!
//! Kernels in WGSL stand in for TensorOps. They take the same arguments, and go through the same code on the host.

use dipper_ops::Arithmetic::Fast;
use dipper_ops::{Backend, Format};

use super::table::check;
use super::{ANY_DEVICE, favourable, options, take_turn};
use crate::gate::probes::{Probe, Sequel};
use crate::gate::{Clock, Extras, race};
use crate::kernel::Kernel;
use crate::operations::{Multiplier, STRIPS};
use crate::weights::DECODING;
use crate::{Gpu, Limits};

macro_rules! stand_in {
    ($entry:literal, $sum:literal) => {{
        static KERNEL: Kernel = Kernel {
            entry: $entry,
            sources: &[
                DECODING,
                STRIPS,
                include_str!("stand_in.wgsl"),
                concat!("fn tampered(sum: f32, row: u32) -> f32 { return ", $sum, "; }\n"),
                concat!("fn ", $entry, "(workgroup: u32, thread: u32) { stand_in(workgroup, thread); }\n"),
            ],
        };
        Some(Multiplier { kernel: &KERNEL, vectors: 16, ..Multiplier::DOTS })
    }};
}

fn good() -> Option<Multiplier> {
    stand_in!("good", "sum")
}

fn open_offering(extras: Extras, fast_dots: bool, clock: Clock) -> Gpu {
    take_turn();
    Gpu::open_within(&options(Fast), ANY_DEVICE, &|limits| Limits { extras, fast_dots, ..limits }, clock).unwrap()
}

fn for_int8(int8_tensors: Option<Multiplier>) -> Extras {
    Extras { int8_tensors, ..Extras::default() }
}

fn assert_falls_back(gpu: &mut Gpu, reason: &str) {
    let description = &gpu.device().description;
    assert!(description.contains(&format!("portable kernels; no TensorOps for int8, since {reason}")), "{description}");
    assert!(gpu.limits.extras.int8_tensors.is_none() && gpu.counters().peak_bytes_held == 0);
    assert!(Probe { format: Format::Int8Rows, sequel: Sequel::Nothing }.check(gpu).unwrap().passed());
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn a_kernel_that_does_not_compile_is_refused() {
    let mut gpu = open_offering(for_int8(stand_in!("broken", "undeclared")), false, &favourable);
    assert_falls_back(&mut gpu, "`broken` does not compile: it is not valid WGSL");
    assert!(gpu.trials()[0].refusal().unwrap().contains("undeclared"));
    assert_eq!(gpu.device().fastest_eight_bit, None);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn a_kernel_that_is_wrong_in_its_last_row_is_refused() {
    let wrong = stand_in!("wrong", "select(sum, sum * 1.000001, row == arguments.rows - 1u)");
    let mut gpu = open_offering(for_int8(wrong), false, &favourable);
    assert_falls_back(&mut gpu, "they differ from the reference");
    assert_eq!(gpu.device().fastest_eight_bit, None);
}

/// The clock is real, and at this shape the kernel does its work 500 times over.
#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn a_slow_kernel_is_refused_and_changes_no_choice_of_precision() {
    let clock = |gpu: &mut Gpu, format, contenders| race(gpu, format, contenders, [16, 128, 64]);
    let mut gpu = open_offering(for_int8(good()), false, &clock);
    assert_falls_back(&mut gpu, "they are no faster");
    assert_eq!(gpu.device().fastest_eight_bit, Some(Format::Int8Rows));
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn a_good_kernel_is_admitted_after_another_has_failed_and_runs_whole_blocks() {
    let extras = Extras { int8_matrices: stand_in!("broken", "undeclared"), bf16_tensors: good(), ..for_int8(good()) };
    let gpu = open_offering(extras, false, &favourable);
    let device = gpu.device();
    assert!(device.description.contains("TensorOps for BF16, TensorOps for int8; no cooperative matrices for int8"));
    assert_eq!((device.fastest_eight_bit, device.activation_bits), (Some(Format::Int8Rows), Some(11)));
    check(gpu, Fast, |case| case.name.contains("decoder apart Bf16") || case.name.contains("first in BF16 Int8Rows"));
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn packed_dot_products_make_int8_the_fastest_unless_bf16_has_units_of_its_own() {
    let fastest = |bf16_tensors, fast_dots| {
        open_offering(Extras { bf16_tensors, ..Extras::default() }, fast_dots, &favourable).device().fastest_eight_bit
    };
    assert_eq!(
        [fastest(None, true), fastest(None, false), fastest(good(), true)],
        [Some(Format::Int8Rows), None, None]
    );
}
