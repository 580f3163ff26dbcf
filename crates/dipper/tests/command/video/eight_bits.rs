//! `--precision int8` and `fp8`, `--keep-bf16`, and the ladder.

use serde_json::Value;

use super::tiny;
use crate::scene::{Expect, Scene, fixture, number};

#[test]
fn auto_says_what_it_took_and_the_cache_keeps_the_blocks() {
    let scene = Scene::new();
    let notes = scene.small(tiny(), "-p a --save-latents latents --keep-bf16 OUT,qkv").succeeds().notes;
    assert!(notes.contains("int8 with qkv,out in BF16") && notes.contains("auto took int8"), "{notes}");
    assert!(scene.dipper("cache list").succeeds().output.contains("int8"));
    let [auto, int8, native, kept] = ["auto", "int8", "native", "int8 --keep-bf16 qkv,out,mlp"]
        .map(|precision| scene.latents(&format!("-p a --precision {precision}")));
    assert!(auto == int8 && int8 != native && native == kept);
}

#[test]
fn text_refuses_what_is_for_video() {
    let scene = Scene::new();
    for command in ["run -p a", "verify", "plan"] {
        for flag in ["--precision fp8", "--keep-bf16 mlp", "--attention int8"] {
            let name = flag.trim_end_matches(" mlp");
            scene.dipper(&format!("{command} {flag}")).arg(fixture("granite")).is_refused(&[name, "for video"]);
        }
    }
}

#[test]
fn verify_passes_in_int8() {
    let report = Scene::new().dipper("verify --precision int8 --task t2va").arg(tiny()).json();
    assert_eq!(report["passed"], true);
}

#[test]
fn the_whole_transformer_in_8_bits_is_planned_within_20_gib() {
    const CLIP: &str = "--width 512 --height 512 --frames 22 --device auto --gpu-memory 20GiB --memory 16GiB";
    let scene = Scene::new();
    for (precision, fits) in [("int8", true), ("native", false)] {
        let line =
            format!("plan minimax-h3 {CLIP} --gpu-gflops 1000 --disk-rate 1GB --link-rate 1GB --precision {precision}");
        let plan = scene.dipper(&line).json();
        let phase = plan["phases"].as_array().unwrap().iter().find(|phase| phase["kind"] == "denoising").unwrap();
        assert_eq!(phase["plan"]["link_bytes"] == 0, fits, "{precision}");
    }
}

/// Checks the update of a block of the released width against BF16's, on the rungs that `flags` choose.
fn check_ladder(flags: &str) {
    let report: Value = Scene::new().dipper(&format!("bench ladder --repeats 1 {flags}")).json();
    let rungs = report["rungs"].as_array().unwrap();
    assert!(!rungs.is_empty());
    for rung in rungs {
        let bound = match rung["name"].as_str().unwrap() {
            name if name.starts_with("fp8") => 8e-2,
            name if name.contains("attention") => 6e-2,
            _ => 4e-2,
        };
        assert!((1e-5..=bound).contains(&number(&rung["relative_error"])), "{rung}");
        assert!(number(&rung["relative_error_with_outliers"]).is_finite(), "{rung}");
        assert!(number(&rung["peak_bytes"]) <= number(&report["bf16_peak_bytes"]), "{rung}");
    }
}

#[test]
#[ignore = "takes minutes"]
fn long_a_real_width_block_is_within_its_bound() {
    check_ladder("--rows 256 all");
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn long_a_real_width_block_is_within_its_bound_on_a_gpu() {
    check_ladder(&format!("--rows 256 --device {} all", if cfg!(target_os = "macos") { "metal" } else { "vulkan" }));
}

#[test]
#[ignore = "needs a CUDA device"]
fn long_a_real_width_block_is_within_its_bounds_on_cuda() {
    check_ladder("--device cuda");
}
