//! What cannot work gives an error, and bad ids do no harm.

use dipper_ops::Arithmetic::{Exact, Fast};
use dipper_ops::operations::{Activation, Clear, Embed, Experts, Norm, Route, Scoring};
use dipper_ops::{Backend, DeviceKind, Error, Format};

use super::{ANY_DEVICE, bits, filled, open, open_within, options, random, random_weights};
use crate::{Gpu, Limits, Request};

#[test]
fn the_other_platforms_interface_is_refused_with_a_remedy() {
    let kind = if cfg!(target_vendor = "apple") { DeviceKind::Vulkan } else { DeviceKind::Metal };
    let refusal = Gpu::open(options(Exact), Request { kind: Some(kind), ..ANY_DEVICE }).err();
    assert!(matches!(refusal, Some(Error::Unavailable(reason)) if reason.contains("--device cpu")));
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn software_is_used_only_when_allowed() {
    let is_software = open(Exact).recorder.driver.device.adapter_info().device_type == wgpu::DeviceType::Cpu;
    let refusal = Gpu::open(options(Exact), Request::default()).err();
    assert_eq!(matches!(refusal, Some(Error::Unavailable(reason)) if reason.contains("software")), is_software);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn what_is_too_large_is_refused_and_the_device_goes_on() {
    let gpu: &mut dyn Backend = &mut open_within(Fast, |limits| Limits { binding_bytes: 64 << 10, ..limits });
    assert!(matches!(gpu.allocate(usize::MAX, 2), Err(Error::Unsupported(_))));

    let [input, output] = [1, 2].map(|seed| random(gpu, 1, 20_000, seed));
    assert!(matches!(gpu.record(Norm { input, weight: input, epsilon: 1e-5, output }), Err(Error::Unsupported(_))));
    let (logits, choices, weights) = (input.view(1, 3000), output.view(1, 2), random(gpu, 1, 2, 3));
    let route = Route {
        logits,
        scoring: Scoring::Sigmoid,
        bias: None,
        groups: None,
        renormalise: true,
        scale: 1.0,
        choices,
        weights,
    };
    assert!(matches!(gpu.record(route), Err(Error::Unsupported(_))));
    assert!(matches!(gpu.write(output, &[1.0]), Err(Error::Arguments(_))));

    gpu.record(Clear { target: output }).unwrap();
    assert_eq!(bits(gpu, output), [0; 20_000]);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn a_lost_device_or_a_refused_command_fails_every_later_call() {
    let faults: [fn(&mut Gpu); 2] = [
        |gpu| gpu.recorder.driver.device.destroy(),
        |gpu| {
            let small = gpu.recorder.storage(16).unwrap().raw;
            gpu.recorder.copy((&small, 0), (&small, 0), 1 << 20);
        },
    ];
    for fault in faults {
        let mut gpu = open(Fast);
        let target = random(&mut gpu, 2, 8, 1);
        gpu.run(&Clear { target }.into()).unwrap();
        fault(&mut gpu);
        assert!(matches!(gpu.read_words(target, &mut [0; 16]), Err(Error::Failed(_))));
        assert!(matches!(gpu.run(&Clear { target }.into()), Err(Error::Failed(_))));
        assert!(matches!(gpu.write_words(target, &[0; 16]), Err(Error::Failed(_))));
        assert!(matches!(gpu.allocate(1, 1), Err(Error::Failed(_))));
        assert!(matches!(gpu.finish(), Err(Error::Failed(_))));
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn ids_out_of_range_leave_the_output_alone() {
    for (arithmetic, rows) in [(Exact, 4), (Fast, 4), (Fast, 40)] {
        let gpu: &mut dyn Backend = &mut open(arithmetic);
        let ids = filled(gpu, rows, 1, &[32, 1 << 20, 1 << 31, u32::MAX].repeat(rows / 4));
        let [input, scratch, output] = [1, 2, 3].map(|seed| random(gpu, rows, 32, seed));
        let before = bits(gpu, output);
        let [table, stack] = [1, 2].map(|count| random_weights(gpu, Format::Int8, [count, 32, 32], 4));
        gpu.record(Embed { ids, table, scale: 1.0, output }).unwrap();
        let (gate, up, down, activation) = (stack, stack, stack, Activation::Silu);
        gpu.record(Experts { input, choices: ids, first: 33, gate, up, down, activation, scratch, output }).unwrap();
        assert_eq!(bits(gpu, output), before);
    }
}
