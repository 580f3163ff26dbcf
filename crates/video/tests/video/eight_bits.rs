//! Whole runs with the denoiser's blocks in 8 bits.

use dipper_golden::{Hardware, Rig, Suite, assert_close};
use dipper_network::Layout;
use dipper_network::block::Layers;
use dipper_stream::Precision;
use dipper_video::files::resume::SavePoint;
use dipper_video::{Kind, Noise};

use crate::memory::assert_same;
use crate::rig::{Outcome, Run, fixture_request, request};

/// Checks the final latents of every case against those of diffusers in float32.
fn check(suite: &Suite, layout: Layout, hardware: Hardware, precision: Precision) {
    let (mut rig, limit) = (Rig::new(hardware, precision), if precision == Precision::Int8 { 5e-2 } else { 8e-2 });
    for case in suite.end_to_end() {
        println!("{} in {precision:?}, from {layout:?}", case["name"]);
        let mut run = Run::new(&suite.model, layout, request(suite, case));
        run.noise = Noise::read(&suite.path(&case["noise"]), &run.job).unwrap();
        let (outcome, expected) = (run.on(&mut rig).unwrap(), suite.tensors(&case["expected"]));
        assert_close("video", &outcome.last().video.values, &expected.values("video"), limit);
        assert_close("audio", &outcome.last().audio.values, &expected.values("audio"), limit);
    }
}

fn check_shared(hardware: Hardware, precision: Precision) {
    for layout in [Layout::Diffusers, Layout::Original] {
        check(&Suite::shared(), layout, hardware, precision);
    }
}

fn denoiser_peak(outcome: &Outcome) -> u64 {
    outcome.reports.iter().find(|report| report.kind == Kind::Denoising).unwrap().counters.peak_bytes_held
}

/// Blocks that are converted in memory, streamed from a passing copy, and read from the cache give the same bits.
fn check_streaming(hardware: Hardware, precision: Precision) {
    for kept in [&[][..], &[Layers::Out]] {
        let (mut run, mut rig) = (Run::of_fixture(fixture_request("t2va")), Rig::new(hardware, precision));
        run.model.transformer.denoiser.keep_bf16(kept);
        let resident = run.on(&mut rig).unwrap();
        for (most_resident, keep_cache) in [(Some(0), false), (Some(1), true), (None, true)] {
            (rig.most_resident, rig.options.keep_cache) = (most_resident, keep_cache);
            let outcome = run.on(&mut rig).unwrap();
            assert_same(&outcome, &resident);
            assert_eq!(denoiser_peak(&outcome) < denoiser_peak(&resident), most_resident.is_some());
        }
    }
}

#[test]
fn int8_latents_are_close_to_those_of_diffusers() {
    check(&Suite::fixture(), Layout::Diffusers, Hardware::Cpu, Precision::Int8);
}

#[test]
fn streamed_int8_equals_resident_int8() {
    check_streaming(Hardware::Cpu, Precision::Int8);
}

#[test]
fn each_part_that_is_not_kept_is_quantised_and_frees_its_bf16() {
    let outcome = |precision, kept: &[Layers]| {
        let mut run = Run::of_fixture(fixture_request("t2va"));
        run.model.transformer.denoiser.keep_bf16(kept);
        run.on(&mut Rig::new(Hardware::Cpu, precision)).unwrap()
    };
    let native = outcome(Precision::Native, &[]);
    assert_same(&outcome(Precision::Int8, &Layers::ALL), &native);
    for part in Layers::ALL {
        let others: Vec<_> = Layers::ALL.into_iter().filter(|other| *other != part).collect();
        let quantised = outcome(Precision::Int8, &others);
        assert!(quantised.last() != native.last() && denoiser_peak(&quantised) < denoiser_peak(&native), "{part:?}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_shared_cases_hold_in_int8() {
    // The fixture has the other layout.
    check(&Suite::shared(), Layout::Original, Hardware::Cpu, Precision::Int8);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn long_int8_holds_and_streams_on_a_gpu() {
    check(&Suite::fixture(), Layout::Diffusers, Hardware::Gpu, Precision::Int8);
    check_streaming(Hardware::Gpu, Precision::Int8);
}

#[test]
#[ignore = "needs ../shared, and a Vulkan or Metal device"]
fn long_shared_cases_hold_in_int8_on_a_gpu() {
    check_shared(Hardware::Gpu, Precision::Int8);
}

#[test]
#[ignore = "needs a CUDA device"]
fn int8_holds_and_streams_on_cuda() {
    check(&Suite::fixture(), Layout::Diffusers, Hardware::Cuda, Precision::Int8);
    check_streaming(Hardware::Cuda, Precision::Int8);
}

#[test]
#[ignore = "needs a CUDA device from the RTX 40 series on"]
fn fp8_holds_and_streams_on_cuda() {
    check(&Suite::fixture(), Layout::Diffusers, Hardware::Cuda, Precision::Fp8);
    check_streaming(Hardware::Cuda, Precision::Fp8);
}

#[test]
#[ignore = "needs ../shared and a CUDA device from the RTX 40 series on"]
fn the_shared_cases_hold_in_8_bits_on_cuda() {
    [Precision::Int8, Precision::Fp8].into_iter().for_each(|precision| check_shared(Hardware::Cuda, precision));
}

#[test]
fn a_run_with_attention_in_8_bits_resumes_only_from_its_own_steps() {
    let mut run = Run::of_fixture(fixture_request("t2va"));
    let [plain, quantised] = [false, true].map(|quantises_attention| {
        run.model.transformer.denoiser.quantises_attention = quantises_attention;
        SavePoint::new("clip".as_ref(), (&run.model, &run.job, &run.noise)).unwrap().path
    });
    assert_ne!(plain, quantised);
}

#[test]
#[ignore = "needs a CUDA device"]
fn attention_in_8_bits_changes_the_latents_only_a_little_on_cuda() {
    let (mut run, mut rig) = (Run::of_fixture(fixture_request("t2va")), Rig::new(Hardware::Cuda, Precision::Native));
    let plain = run.latents_on(&mut rig).unwrap();
    run.model.transformer.denoiser.quantises_attention = true;
    let quantised = run.latents_on(&mut rig).unwrap();
    assert!(quantised.last() != plain.last());
    assert_close("video", &quantised.last().video.values, &plain.last().video.values, 5e-2);
    assert_close("audio", &quantised.last().audio.values, &plain.last().audio.values, 5e-2);
}
