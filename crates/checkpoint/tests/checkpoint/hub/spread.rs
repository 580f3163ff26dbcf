//! Downloads that are spread over folders.

use super::*;

impl Scene {
    fn pull_to(&self, folders: &[&str]) -> Result<PathBuf> {
        let folders: Vec<_> = folders.iter().map(|folder| self.home.path().join(folder)).collect();
        self.settings.pull_to(NAME, &Selection::text(), &folders)
    }

    /// The folders under `home` that really hold the two shards, which must be whole and right.
    #[track_caller]
    fn places(&self) -> [String; 2] {
        let (snapshot, home) = (self.assert_downloads(), self.home.path().canonicalize().unwrap());
        [FIRST, SECOND].map(|file| {
            let real = snapshot.join(file).canonicalize().unwrap();
            real.strip_prefix(&home).unwrap().iter().next().unwrap().to_str().unwrap().to_owned()
        })
    }

    /// The bytes on the cache's drive.
    fn cached_bytes(&self) -> u64 {
        let entries = fs::read_dir(self.repository().join("blobs")).unwrap();
        let sizes = entries.map(|entry| entry.unwrap().metadata().unwrap());
        sizes.filter(|metadata| metadata.is_file()).map(|metadata| metadata.len()).sum()
    }

    fn interrupted() -> Self {
        let scene = Self::with_faults([Fault::CutAfter(10_000)].into_iter().chain([Fault::Status(500); 5]));
        assert_refused(scene.pull_to(&["a", "b"]), &["byte 10000"]);
        assert!(scene.cached_bytes() < 1000);
        scene.hub.state().requests.clear();
        scene
    }
}

#[test]
fn shards_go_to_the_folders_and_the_name_opens_as_usual() {
    let scene = Scene::new();
    scene.leave_partial(&digest(FIRST, &scene.hub.state().files[FIRST]), 5000);
    let folder = scene.pull_to(&["a", "b"]).unwrap();
    assert_eq!(scene.locate_offline(NAME).unwrap(), folder);
    assert_eq!(Checkpoint::open(&folder).unwrap().names().len(), 2);
    assert_eq!(scene.places(), ["a", "b"]);
    assert!(scene.cached_bytes() < 1000);

    // Neither other folders nor a new commit with the same shards fetch them again.
    scene.hub.state().commit = "b".repeat(40);
    assert_ne!(scene.pull_to(&["c"]).unwrap(), folder);
    assert_eq!(scene.places(), ["a", "b"]);
    assert_eq!([FIRST, SECOND].map(|file| scene.hub.offsets(file)), [[0], [0]]);
}

#[test]
fn a_second_try_resumes_in_the_same_places() {
    // With no folders, it is a plain pull.
    for folders in [&["b", "a"][..], &[]] {
        let scene = Scene::interrupted();
        scene.pull_to(folders).unwrap();
        assert_eq!(scene.places(), ["a", "b"]);
        assert_eq!(scene.hub.offsets(FIRST), [10_000]);
    }
}

#[test]
fn unfinished_shards_follow_a_change_of_folders() {
    let scene = Scene::interrupted();
    scene.pull_to(&["b", "c"]).unwrap();
    assert_eq!(scene.places(), ["c", "b"]);
    assert_eq!(fs::read_dir(scene.home.path().join("a/models--owner--model")).unwrap().count(), 0);
}

#[test]
fn an_absent_drive_is_named_and_the_remedy_keeps_the_other_shards() {
    let scene = Scene::new();
    scene.pull_to(&["a", "b"]).unwrap();
    fs::remove_dir_all(scene.home.path().join("b/models--owner--model")).unwrap();
    scene.hub.state().requests.clear();
    for result in [scene.locate(), scene.locate_offline(NAME), scene.pull_to(&["a", "b"])] {
        assert_refused(result, &["b/models--owner--model", "mount its drive"]);
    }
    assert!(scene.hub.state().requests.is_empty());

    fs::remove_dir_all(scene.repository()).unwrap();
    scene.pull_to(&["c", "a"]).unwrap();
    assert_eq!(scene.places(), ["a", "c"]);
    assert!(scene.hub.offsets(FIRST).is_empty());
}

#[test]
fn folders_are_checked_before_any_shard_is_fetched() {
    let scene = Scene::new();
    fs::write(scene.home.path().join("file"), "").unwrap();
    assert_refused(scene.pull_to(&["a", "file"]), &["file/models--owner--model", "--to"]);

    scene.hub.state().files.remove(SECOND);
    let huge = json!({"type": "file", "path": SECOND, "size": 1_u64 << 60, "oid": "c".repeat(40)});
    scene.hub.state().extra_entries.push(huge);
    assert_refused(scene.pull_to(&["a", "b"]), &["1.15 EB more", "/a, ", "/b; make room"]);
    assert!(scene.hub.offsets(FIRST).is_empty());
}
