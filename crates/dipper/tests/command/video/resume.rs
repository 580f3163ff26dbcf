//! Runs that are stopped or fail, and go on.

use super::{overwrite, spoil, tiny};
use crate::scene::{Expect, Scene};

fn save_points(scene: &Scene) -> Vec<String> {
    scene.files().into_iter().filter(|file| file.ends_with(".resume")).collect()
}

/// Leaves all steps of the prompt `a` done and `clip.mp4` as it was, by a failure among the frames.
fn fail_in_decoding(scene: &Scene) {
    let model = scene.copy_model(&tiny(), "model", |_| true);
    spoil(&model.join("vae"), "decoder.proj_out.bias");
    scene.write("clip.mp4", "older");
    scene.small(model, "-p a -o clip.mp4").is_refused(&["2 of 2 steps are kept", "--resume"]);
    assert_eq!(scene.read("clip.mp4"), b"older");
    assert_eq!(scene.files(), ["clip.mp4", &save_points(scene)[0]]);
}

#[test]
fn a_failure_in_decoding_loses_no_step() {
    let scene = Scene::new();
    fail_in_decoding(&scene);
    scene.video(tiny(), "-o alone.mp4 --from-latents").arg(&save_points(&scene)[0]).succeeds();
    let report = scene.small(tiny(), "-p a -o clip.mp4 --resume").json();
    assert_eq!(report["profile"]["phases"][0]["kind"], "audio_decoder");
    scene.small(tiny(), "-p a -o whole.mp4").succeeds();
    assert_eq!(scene.files(), ["alone.mp4", "clip.mp4", "whole.mp4"]);
    assert!(["alone.mp4", "clip.mp4"].iter().all(|name| scene.read(name) == scene.read("whole.mp4")));
}

#[test]
fn only_the_same_run_goes_on() {
    let scene = Scene::new();
    fail_in_decoding(&scene);
    scene.fetch("media/colour.png", "first.png");
    let resume = |model: &std::path::Path, flags: &str| scene.small(model, &format!("-o clip.mp4 --resume {flags}"));
    for flags in ["-p b", "-p a --seed 1", "-p a --first-frame first.png"] {
        resume(&tiny(), flags).is_refused(&["cannot resume", "\"a\"", "\"seed\":42"]);
    }
    let tuned = scene.copy_model(&tiny(), "model", |_| true);
    overwrite(&tuned.join("transformer"), "transformer_blocks.1.attn.to_out.0.weight", 0x3c);
    resume(&tuned, "-p a").is_refused(&["cannot resume", "model"]);

    // Another run to the same name leaves the kept steps alone.
    scene.small(tiny(), "-p b -o clip.mp4").succeeds();
    let notes = resume(&tiny(), "-p a --precision exact").succeeds().notes;
    assert!(notes.contains("after step 2 of 2") && notes.contains("had --precision int8"), "{notes}");
}

#[test]
fn a_change_of_the_parts_in_bf16_is_said() {
    let scene = Scene::new();
    fail_in_decoding(&scene);
    let notes = scene.small(tiny(), "-p a -o clip.mp4 --resume --keep-bf16 mlp").succeeds().notes;
    assert!(notes.contains("had another --keep-bf16"), "{notes}");
}

#[test]
fn a_damaged_save_point_is_refused_and_a_missing_one_is_said() {
    let scene = Scene::new();
    fail_in_decoding(&scene);
    scene.write(&save_points(&scene)[0], "cut");
    scene.small(tiny(), "-p a -o clip.mp4 --resume").is_refused(&["cannot resume", ".resume"]);
    scene.small(tiny(), "-p a -o clip.mp4").succeeds();
    assert!(scene.small(tiny(), "-p a -o clip.mp4 --resume").succeeds().notes.contains("starts at the first"));
}

#[cfg(unix)]
mod signals {
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Command, ExitStatus, Stdio};

    use super::*;
    use crate::video::{SMALL, send};

    fn long_run(scene: &Scene, flags: &str) -> Command {
        scene.video(tiny(), &format!("-p a {SMALL} --steps 40 {flags}"))
    }

    /// Sends a signal as soon as a step is kept.
    fn signal_after_a_step(scene: &Scene, command: &mut Command, signal: i32) -> ExitStatus {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let is_kept = || {
            scene
                .path("")
                .read_dir()
                .unwrap()
                .any(|file| file.unwrap().path().extension().is_some_and(|end| end == "resume"))
        };
        while !is_kept() {
            if let Some(status) = child.try_wait().unwrap() {
                return status;
            }
            std::thread::yield_now();
        }
        send(&child, signal);
        child.wait().unwrap()
    }

    #[test]
    fn a_stopped_or_killed_run_goes_on_to_the_same_bytes() {
        let scene = Scene::new();
        long_run(&scene, "-o whole.mp4").succeeds();
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGKILL] {
            // On a busy machine the run may be done before the signal is sent.
            let mut attempts = (0..20).map(|_| {
                scene.write("clip.mp4", "older");
                signal_after_a_step(&scene, &mut long_run(&scene, "-o clip.mp4"), signal)
            });
            let status = attempts.find(|_| scene.read("clip.mp4") == b"older").unwrap();
            let expected = if signal == libc::SIGKILL { (None, Some(signal)) } else { (Some(130), None) };
            assert_eq!((status.code(), status.signal()), expected);
            assert!(long_run(&scene, "-o clip.mp4 --resume").succeeds().notes.contains("going on after step"));
            assert_eq!(scene.read("clip.mp4"), scene.read("whole.mp4"));
            assert_eq!(save_points(&scene), [""; 0]);
        }
    }

    #[test]
    fn a_run_under_nohup_outlives_its_terminal() {
        let scene = Scene::new();
        let (run, mut nohup) = (long_run(&scene, "--save-latents latents"), scene.program("nohup"));
        nohup.arg(run.get_program()).args(run.get_args());
        assert!(signal_after_a_step(&scene, &mut nohup, libc::SIGHUP).success());
        assert_eq!(scene.files(), ["latents"]);
    }
}
