//! Whole runs of every task, with their traces, against diffusers.

use dipper_golden::{Hardware, Rig, Suite, Tensors, assert_close};
use dipper_network::Layout;
use dipper_stream::Precision;
use dipper_video::schedule::Tag;
use dipper_video::{Job, Noise};
use serde_json::Value;

use crate::rig::{Outcome, Run, request};
use crate::stages::largest_difference;

fn check(suite: &Suite, layout: Layout, hardware: Hardware) {
    for precision in [Precision::Exact, Precision::Native] {
        let mut rig = Rig::new(hardware, precision);
        for case in suite.end_to_end() {
            println!("{} in {precision:?}, from {layout:?}", case["name"]);
            let mut run = Run::new(&suite.model, layout, request(suite, case));
            let recorded = Noise::read(&suite.path(&case["noise"]), &run.job).unwrap();
            check_noise(&run.noise, &recorded);
            run.noise = recorded;
            let (outcome, trace) = (run.on(&mut rig).unwrap(), suite.tensors(&case["trace"]));
            check_rows(&run.job, case, &trace);
            check_trace(&outcome, &trace, precision);
            check_result(suite, case, &outcome, precision);
        }
    }
}

/// A seed gives what PyTorch drew.
fn check_noise(drawn: &Noise, recorded: &Noise) {
    let all = |noise: &Noise| {
        [noise.start.video.values.clone(), noise.start.audio.values.clone(), noise.conditions.concat().concat()]
            .concat()
    };
    assert!(largest_difference(&all(drawn), &all(recorded)) <= 1e-5);
}

fn check_rows(job: &Job, case: &Value, trace: &Tensors) {
    assert_eq!(
        [job.frames, job.packing.rows()],
        [&case["output_frames"], &case["total_rows"]].map(|count| count.as_u64().unwrap() as usize)
    );
    assert_eq!(job.presentation.ids, trace.ids("token_ids"));
    let entries: Vec<_> = job.packing.choices.iter().map(|choice| job.schedule.entries(1)[*choice as usize]).collect();
    let tags: Vec<_> = trace.ids("row_tags").iter().map(|tag| Tag::ALL[*tag as usize]).collect();
    assert_eq!(entries.iter().map(|entry| entry.tag).collect::<Vec<_>>(), tags);
    let timesteps: Vec<_> = entries.iter().map(|entry| entry.timestep).collect();
    assert!(largest_difference(&timesteps, &trace.values("row_timesteps_step1")) <= 1e-4);
    assert!(largest_difference(job.packing.positions.as_flattened(), &trace.values("row_positions")) <= 1e-4);
}

fn check_trace(outcome: &Outcome, trace: &Tensors, precision: Precision) {
    for name in trace.names() {
        let (shown, limit) = match name.as_str() {
            "prompt_embeds" => (format!("LanguageModel/hidden.{}", dipper_prompt::LAYERS), 5e-5),
            _ if name.starts_with("cond_audio.") => (format!("AudioEncoder/{name}"), 5e-5),
            _ if name.starts_with("cond") => (format!("VideoEncoder/{name}"), 5e-4),
            _ => continue,
        };
        let limit = if precision == Precision::Exact { limit } else { 1.5e-2 };
        assert_close(&name, &outcome.trace.results[&shown], &trace.values(&name), limit);
    }
}

fn check_result(suite: &Suite, case: &Value, outcome: &Outcome, precision: Precision) {
    let (expected, is_exact) = (suite.tensors(&case["expected"]), precision == Precision::Exact);
    let limits = if is_exact { &case["tolerance"] } else { &suite.cases["end_to_end_tolerance_bf16"] };
    let limit = |key: &str| limits[key].as_f64().unwrap();
    assert_close("video", &outcome.last().video.values, &expected.values("video"), limit("latents_rel_l2"));
    assert_close("audio", &outcome.last().audio.values, &expected.values("audio"), limit("latents_rel_l2"));
    if expected.names().contains(&"waveform".into()) {
        assert_close("waveform", &outcome.waveform(), &expected.values("waveform"), limit("waveform_rel_l2"));
    }
    if expected.names().contains(&"frames".into()) {
        let (actual, expected): (Vec<f32>, _) =
            (outcome.pixels().into_iter().map(f32::from).collect(), expected.values("frames"));
        let largest = f64::from(largest_difference(&actual, &expected));
        let mean = |power| {
            actual.iter().zip(&expected).map(|(ours, theirs)| f64::from(ours - theirs).abs().powi(power)).sum::<f64>()
                / actual.len() as f64
        };
        let decibels = 10.0 * (255.0 * 255.0 / mean(2)).log10();
        println!("frames: off by at most {largest}, by {:.1e} on average; {decibels:.1} dB", mean(1));
        assert!(if is_exact {
            largest <= limit("frames_max_abs") && mean(1) <= limit("frames_mean_abs")
        } else {
            decibels >= limit("frames_min_psnr_db")
        });
    }
}

#[test]
fn every_task_matches_diffusers() {
    check(&Suite::fixture(), Layout::Diffusers, Hardware::Cpu);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn every_task_matches_diffusers_on_a_gpu() {
    check(&Suite::fixture(), Layout::Diffusers, Hardware::Gpu);
}

#[test]
#[ignore = "needs ../shared"]
fn the_shared_cases_hold_from_both_layouts() {
    [Layout::Diffusers, Layout::Original].into_iter().for_each(|layout| check(&Suite::shared(), layout, Hardware::Cpu));
}

#[test]
#[ignore = "needs ../shared, and a Vulkan or Metal device"]
fn the_shared_cases_hold_from_both_layouts_on_a_gpu() {
    [Layout::Diffusers, Layout::Original].into_iter().for_each(|layout| check(&Suite::shared(), layout, Hardware::Gpu));
}

#[test]
#[ignore = "needs a CUDA device"]
fn every_task_matches_diffusers_on_cuda() {
    check(&Suite::fixture(), Layout::Diffusers, Hardware::Cuda);
}

#[test]
#[ignore = "needs ../shared and a CUDA device"]
fn the_shared_cases_hold_from_both_layouts_on_cuda() {
    [Layout::Diffusers, Layout::Original]
        .into_iter()
        .for_each(|layout| check(&Suite::shared(), layout, Hardware::Cuda));
}
