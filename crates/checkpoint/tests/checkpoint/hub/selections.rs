//! Selections made at run time, of a repository whose parts are in folders.

use super::*;

const MARKER: &str = "model_index.json";
const EARLY: &str = "encoder/early.safetensors";
const LATE: &str = "encoder/late.safetensors";
const DECODER: &str = "decoder/weights.safetensors";

fn scene() -> Scene {
    let scene = Scene::new();
    let index = json!({"weight_map": {"layers.0": "early.safetensors", "layers.1": "late.safetensors"}});
    let files = [
        (MARKER, b"{}".to_vec()),
        ("encoder/config.json", b"{ }".to_vec()),
        ("encoder/model.safetensors.index.json", index.to_string().into()),
        (EARLY, shard_of("layers.0", b"0")),
        (LATE, shard_of("layers.1", b"1")),
        (DECODER, shard_of("weight", b"2")),
    ];
    scene.hub.state().files = files.into_iter().map(|(name, bytes)| (name.to_owned(), bytes)).collect();
    scene
}

fn configs() -> Selection {
    Selection::default().required([MARKER, "encoder/config.json"]).optional(["decoder/config.json"])
}

fn encoder(layers: usize) -> Selection {
    configs().checkpoint_partly("encoder/model", move |name| name["layers.".len()..].parse::<usize>().unwrap() < layers)
}

fn decoder() -> Selection {
    Selection::default().checkpoint("decoder/weights")
}

fn offline(scene: &Scene) -> Settings {
    Settings { offline: true, ..scene.settings.clone() }
}

#[test]
fn each_selection_adds_only_its_own_files_to_the_snapshot() {
    let scene = scene();
    let requests = || [EARLY, LATE, DECODER].map(|file| scene.hub.offsets(file).len());
    let folder = scene.settings.locate(NAME, &configs()).unwrap();
    assert_eq!((fs::read(folder.join("encoder/config.json")).unwrap(), requests()), (b"{ }".to_vec(), [0, 0, 0]));

    assert_eq!((scene.settings.locate(NAME, &encoder(1)).unwrap(), requests()), (folder.clone(), [1, 0, 0]));
    Checkpoint::open_partly(folder.join("encoder"), "model", |name| name == "layers.0").unwrap();
    assert_eq!(offline(&scene).locate(NAME, &encoder(1)).unwrap(), folder);
    assert_refused(offline(&scene).locate(NAME, &encoder(2)), &["HF_HUB_OFFLINE"]);

    assert_eq!((scene.settings.pull(NAME, &decoder()).unwrap(), requests()), (folder.clone(), [1, 0, 1]));
    assert_eq!((scene.settings.locate(NAME, &encoder(2)).unwrap(), requests()), (folder.clone(), [1, 1, 1]));
    assert_eq!(Checkpoint::open(folder.join("encoder")).unwrap().names().len(), 2);
    assert_refused(scene.settings.locate(NAME, &configs().required(["vae/config.json"])), &["no vae/config.json"]);
}

#[cfg(unix)]
#[test]
fn a_selection_spread_over_folders_outlives_a_new_commit() {
    let scene = scene();
    let drive = scene.home.path().canonicalize().unwrap().join("drive");
    scene.settings.pull_to(NAME, &encoder(1), std::slice::from_ref(&drive)).unwrap();
    scene.hub.state().commit = "b".repeat(40);
    let folder = scene.settings.pull(NAME, &decoder()).unwrap();
    assert_eq!(offline(&scene).locate(NAME, &encoder(1)).unwrap(), folder);
    assert!(folder.join(EARLY).canonicalize().unwrap().starts_with(drive) && !folder.join(LATE).exists());
}

#[test]
fn a_file_is_known_from_the_hub_the_cache_or_a_folder() {
    let scene = scene();
    let answers =
        |settings: &Settings, model: &str| [MARKER, "config.json"].map(|file| settings.has_file(model, file).unwrap());
    assert_eq!(answers(&offline(&scene), NAME), [false, false]);
    assert_eq!(answers(&scene.settings, "not a name"), [false, false]);
    assert!(scene.hub.state().requests.is_empty());
    assert_eq!(answers(&scene.settings, NAME), [true, false]);

    let folder = scene.settings.pull(NAME, &configs()).unwrap();
    scene.hub.state().refusal = Some(404);
    assert_eq!(answers(&scene.settings, NAME), [true, false]);
    assert!(scene.settings.has_file(NAME, LATE).unwrap());
    assert_eq!(answers(&scene.settings, folder.to_str().unwrap()), [true, false]);
    fs::remove_dir_all(scene.repository().join("trees")).unwrap();
    assert_eq!(answers(&offline(&scene), NAME), [true, false]);
    assert_refused(scene.settings.has_file("owner/other", MARKER), &["owner/other", "spelling"]);
}
