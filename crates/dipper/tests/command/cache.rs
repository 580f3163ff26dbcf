//! Downloaded models and quantised weights between runs.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::scene::{Expect, Scene, fixture, length};

const QUANTISED: &str = "--ids 1,2,3 --max-tokens 0 --precision int8 --save-logits saved";

fn entries(scene: &Scene) -> Value {
    scene.dipper("cache list").json()["entries"].take()
}

/// The files of the only model in the cache, in int8.
fn quantised_files(scene: &Scene) -> Vec<PathBuf> {
    let folder = Path::new(entries(scene)[0]["path"].as_str().unwrap()).join("int8");
    let files = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
    let mut files: Vec<_> = files.filter(|path| !path.ends_with("lock")).collect();
    files.sort();
    files
}

fn quantised_logits(scene: &Scene, flags: &str) -> Vec<u8> {
    scene.run(&fixture("k3"), &format!("{QUANTISED} {flags}")).succeeds();
    fs::read(scene.path("saved")).unwrap()
}

#[test]
fn offline_only_a_complete_download_will_do() {
    let scene = Scene::new();
    scene.dipper("pull owner/model").is_refused(&["owner/model", "HF_HUB_OFFLINE"]);
    let (root, commit) = ("home/hub/models--owner--model", "a".repeat(40));
    let folder = scene.copy("k3", &format!("{root}/snapshots/{commit}"));
    fs::create_dir(scene.path(root).join("refs")).unwrap();
    fs::write(scene.path(root).join("refs/main"), commit).unwrap();
    assert_eq!(scene.dipper("pull owner/model").succeeds().output, format!("{}\n", folder.display()));
    scene.dipper("run owner/model --ids 1 --max-tokens 1").succeeds();
    scene.dipper("pull owner/model --to elsewhere").is_refused(&["HF_HUB_OFFLINE"]);

    fs::remove_file(folder.join("model-00002-of-000006.safetensors")).unwrap();
    for line in ["pull owner/model", "run owner/model --ids 1"] {
        scene.dipper(line).is_refused(&["owner/model", "HF_HUB_OFFLINE"]);
    }
}

#[test]
fn weights_are_quantised_once_unless_the_cache_is_turned_off() {
    let scene = Scene::new();
    let expected = quantised_logits(&scene, "--no-cache");
    assert_eq!(entries(&scene), json!([]));
    let times = || {
        assert!(quantised_logits(&scene, "") == expected);
        Vec::from_iter(quantised_files(&scene).iter().map(|file| file.metadata().unwrap().modified().unwrap()))
    };
    let first = times();
    assert!(!first.is_empty() && times() == first);
}

#[test]
fn entries_are_listed_and_cleared() {
    let scene = Scene::new();
    for (name, folder) in [("k3", "first-model"), ("granite", "second-model")] {
        scene.run(&scene.copy(name, folder), QUANTISED).succeeds();
    }
    let listing = scene.dipper("cache list").succeeds().output;
    assert!(["first-model", "second-model", "int8"].iter().all(|word| listing.contains(word)), "{listing}");
    scene.dipper("cache clear third-model").is_refused(&["third-model"]);
    scene.dipper("cache clear ''").is_refused(&["MODEL"]);
    assert_eq!(length(&entries(&scene)), 2);

    scene.dipper("cache clear FIRST-model").succeeds();
    let left = entries(&scene);
    assert!(length(&left) == 1 && left[0]["source"].as_str().unwrap().ends_with("second-model"), "{left}");
    scene.dipper("cache clear").succeeds();
    assert_eq!(entries(&scene), json!([]));
    scene.run(&scene.path("first-model"), QUANTISED).succeeds();
}

/// Past a limit on the size of files, the kernel kills a process within that very write, with no more chance to tidy up
/// than SIGKILL gives.
#[cfg(target_os = "linux")]
#[test]
fn a_run_killed_while_it_quantises_leaves_nothing_that_the_next_trusts() {
    use std::os::unix::process::ExitStatusExt;
    const FILE_TOO_LARGE: i32 = 25;

    let clean = Scene::new();
    let expected = quantised_logits(&clean, "");
    let sizes =
        |scene: &Scene| Vec::from_iter(quantised_files(scene).iter().map(|file| file.metadata().unwrap().len()));
    let whole = sizes(&clean);
    let largest = whole.iter().max().unwrap();
    for bytes in [1024, largest / 2, largest - 1] {
        let scene = Scene::new();
        let script = format!("ulimit -c 0; ulimit -f {}; exec \"$@\"", bytes / 512);
        let run = scene.run(&fixture("k3"), QUANTISED);
        let killed =
            scene.program("sh").args(["-c", &script, "sh"]).arg(run.get_program()).args(run.get_args()).output();
        assert_eq!(killed.unwrap().status.signal(), Some(FILE_TOO_LARGE));
        let left = sizes(&scene);
        assert!(!left.is_empty() && left != whole, "the run should have died within a file");

        assert!(quantised_logits(&scene, "") == expected);
        assert_eq!(sizes(&scene), whole);
    }
}
