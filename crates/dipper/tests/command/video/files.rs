//! The flags for adapters and for single files.

use dipper_golden::{Bundle, Stored};
use safetensors::Dtype;
use serde_json::json;

use super::{SMALL, spoil, tiny};
use crate::scene::{Expect, Scene};

impl Scene {
    /// Writes the fixture's adapter here, with more metadata.
    pub(super) fn adapter(&self, name: &str, notes: &[[&str; 2]]) {
        Bundle::read(&Bundle::adapter_path("native")).noting(notes).write(self.path(name));
    }
}

#[test]
fn steps_and_shifts_travel_with_an_adapter_unless_flags_say_otherwise() {
    let scene = Scene::new();
    scene.adapter("fast", &[["sampler_steps", "3"], ["video_shift", "6"], ["audio_shift", "2"]]);
    scene.adapter("other", &[["sampler_steps", "4"]]);
    scene.adapter("turbo", &[]);
    let video = |flags: &str| scene.video(tiny(), &format!("{SMALL} -p a --save-latents latents {flags}"));
    let schedule = |flags: &str| {
        let report = video(flags).json();
        json!([report["steps"], report["video_shift"], report["audio_shift"]])
    };
    assert_eq!(schedule("--lora fast"), json!([3, 6.0, 2.0]));
    assert_eq!(schedule("--lora fast --lora other --steps 2 --audio-shift 4"), json!([2, 6.0, 4.0]));
    video("--lora fast --lora other").is_refused(&["fast asks for --steps 3", "other for 4"]);
    assert!(video("--lora turbo --steps 1").succeeds().notes.contains("does not state --video-shift"));
}

#[test]
fn each_adapter_takes_its_own_scale_and_alpha() {
    let scene = Scene::new();
    ["a", "b"].into_iter().for_each(|name| scene.adapter(name, &[]));
    let video = |flags: &str| scene.small(tiny(), &format!("-p a {flags}"));
    let notes = video("--lora a:0.5 --lora b --lora-alpha 8 --save-latents latents").succeeds().notes;
    let lines = [
        "alpha 1 (from its metadata), scale 0.5: multiplied by 0.25",
        "alpha 8 (from --lora-alpha), scale 1: multiplied by 4",
    ];
    assert!(lines.iter().all(|line| notes.contains(line)), "{notes}");
    let doubled = scene.latents("-p a --lora a:2");
    assert!(scene.latents("-p a --lora-alpha 2 --lora a") == doubled && scene.latents("-p a --lora a") != doubled);

    video("--lora-alpha 8 --lora a --lora b -o clip.mp4").is_refused(&["after the --lora"]);
    video("--lora-alpha 8 -o clip.mp4").is_refused(&["--lora"]);
    video("--lora a:strong -o clip.mp4").is_refused(&["a:strong"]);
    video("--lora a --save-latents a").is_refused(&["named twice"]);
    #[cfg(unix)]
    {
        scene.adapter("at 12:30", &[]);
        assert_eq!(scene.latents("-p a --lora 'at 12:30' --lora 'at 12:30:0'"), scene.latents("-p a --lora a"));
    }
}

#[test]
fn a_run_goes_on_only_with_the_same_adapters() {
    let scene = Scene::new();
    scene.adapter("style", &[]);
    let broken = scene.copy_model(&tiny(), "model", |_| true);
    spoil(&broken.join("vae"), "decoder.proj_out.bias");
    scene.small(broken, "-p a -o clip.mp4 --lora style").is_refused(&["2 of 2 steps are kept"]);
    let resume = |flags: &str| scene.small(tiny(), &format!("-p a -o clip.mp4 --resume {flags}"));
    for flags in ["", "--lora style:0.5", "--lora style --lora-alpha 4"] {
        resume(flags).is_refused(&["cannot resume", "style"]);
    }
    assert!(resume("--lora style").succeeds().notes.contains("after step 2 of 2"));
}

#[test]
fn a_single_file_is_described_or_refused_with_a_remedy() {
    let (scene, mut joined) = (Scene::new(), Bundle::fixture("FL2VA/transformer"));
    joined.tensors.insert("blocks.0.gate.weight".into(), Stored::new(Dtype::F32, &[1], &[0.0]));
    joined.write(scene.path("h3_ref2va"));
    let flags = "-p a --precision exact --transformer h3_ref2va --transformer-qkv interleaved";
    let notes = scene.small(tiny(), &format!("{flags} --save-latents latents")).succeeds().notes;
    let words = ["BF16, 5 blocks, QKV rows taken as interleaved", "`blocks.0.gate.weight`", "needs the fl2va one"];
    assert!(words.iter().all(|word| notes.contains(word)), "{notes}");
    assert_eq!(crate::scene::tensor(&scene.path("latents"), "video").1, scene.latents("-p a --precision exact"));

    scene.write("h3.gguf", b"GGUF\x03\0\0\0\0\0\0\0\0\0\0\0");
    scene.small(tiny(), "-p a -o clip.mp4 --transformer h3.gguf").is_refused(&["h3.gguf", "GGUF", "safetensors"]);
    scene.small(tiny(), "-p a -o clip.mp4 --text-encoder h3_ref2va").is_refused(&["give it to --transformer"]);
    scene.small("h3_ref2va", "-p a -o clip.mp4").is_refused(&["--transformer"]);
}
