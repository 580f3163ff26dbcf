//! The step savers' flags, and what the commands say of them.

use serde_json::json;

use super::{SMALL, spoil, tiny};
use crate::scene::{Expect, Scene};

#[test]
fn a_preset_says_what_it_chose_and_named_flags_override_it() {
    let scene = Scene::new();
    let run = |flags: &str| scene.video(tiny(), &format!("-p a {SMALL} --steps 9 --save-latents latents {flags}"));
    let notes = run("--preset Draft --token-reduction").succeeds().notes;
    let chosen = "preset draft: velocity reuse 3, 1 of 5 blocks skipped, token reduction; 16 of 45 block evaluations";
    assert!(notes.contains(chosen) && notes.contains("warning: token reduction with"), "{notes}");
    let report = run("--preset balanced --block-reuse 4 --skip-blocks 2 --video-shift 6").json();
    let used = json!({
        "preset": "balanced", "velocity_reuse": 1, "block_reuse": 4, "skip_blocks": 2, "skipped_blocks": [2, 3],
        "token_reduction": false, "render_width": 64, "render_height": 32,
    });
    assert_eq!(
        [&report["savers"], &report["block_evaluations"], &report["video_shift"]],
        [&used, &json!(9), &json!(6.0)]
    );
    assert_eq!(scene.latents("-p a --preset best"), scene.latents("-p a"));
}

#[test]
fn savers_that_make_no_sense_are_refused() {
    let scene = Scene::new();
    for (flags, cause) in [
        ("--velocity-reuse 2 --block-reuse 2", "choose one"),
        ("--skip-blocks 3", "can spare 2"),
        ("--token-reduction --width 32 --height 32", "no pairs"),
        ("--render-scale 1.5", "from 0.25 to 1"),
        ("--audio-shift 0", "from 0.01 to 1000"),
    ] {
        scene.video(tiny(), &format!("-p a -o clip.mp4 {flags}")).is_refused(&[cause]);
    }
    scene.video(tiny(), "-o clip.mp4 --from-latents latents --preset draft").is_refused(&["--from-latents"]);
    assert_eq!(scene.files(), [""; 0]);
}

#[test]
fn what_was_rendered_small_is_enlarged_also_when_it_is_resumed_or_decoded_later() {
    let scene = Scene::new();
    let flags = "-p a --width 128 --height 64 --frames 22 --steps 3 --render-scale 0.5 --skip-blocks 2";
    let model = scene.copy_model(&tiny(), "model", |_| true);
    spoil(&model.join("vae"), "decoder.proj_out.bias");
    let run = |model, more: &str| scene.video(model, &format!("{flags} {more}"));
    run(model, "--velocity-reuse 2 -o resumed.mp4").is_refused(&["3 of 3 steps are kept"]);
    run(tiny(), "--block-reuse 2 -o resumed.mp4 --resume").is_refused(&["cannot resume", "\"velocity_reuse\":2"]);
    let report = run(tiny(), "--velocity-reuse 2 -o resumed.mp4 --resume").json();
    assert_eq!(report["savers"]["skipped_blocks"], json!([2, 3]));
    run(tiny(), "--velocity-reuse 2 -o whole.mp4 --save-latents latents").succeeds();
    assert_eq!(scene.video(tiny(), "-o later.mp4 --from-latents latents").json()["width"], 128);
    assert!(["resumed.mp4", "later.mp4"].iter().all(|name| scene.read(name) == scene.read("whole.mp4")));
}

#[test]
fn a_plan_knows_the_savers() {
    let scene = Scene::new();
    let plan = |flags: &str| {
        let machine = "minimax-h3 --memory 64GiB --cpu-gflops 1000 --disk-rate 3GB";
        scene.dipper("plan").args(machine.split(' ').chain(flags.split_whitespace())).json()
    };
    let (whole, draft) = (plan(""), plan("--preset draft"));
    assert_eq!([&draft["block_evaluations"], &draft["savers"]["render_height"], &draft["height"]], [320, 480, 768]);
    assert!(draft["projected_seconds"].as_f64().unwrap() < whole["projected_seconds"].as_f64().unwrap() / 5.0);
    assert!(draft["weight_bytes"].as_u64() < whole["weight_bytes"].as_u64());
}
