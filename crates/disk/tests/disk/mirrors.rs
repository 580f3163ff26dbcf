use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use dipper_disk::{Disk, FileId, Settings};
use tempfile::TempDir;

use crate::{MIB, cut, folder, read, write_random};

/// The unit in which mirrors are checked.
const BLOCK: usize = 4 * MIB;
/// Long enough that opening samples only some blocks: not the one that holds `UNSAMPLED`.
const LENGTH: usize = 20 * BLOCK + 123;
const UNSAMPLED: usize = BLOCK + 4567;

/// The file `shard`, and a copy of it in the folder `mirror`.
struct Scene {
    root: TempDir,
    bytes: Vec<u8>,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Scene {
    fn new() -> Self {
        let root = folder();
        let bytes = write_random(&root.path().join("shard"), LENGTH, 1);
        fs::create_dir(root.path().join("mirror")).unwrap();
        fs::write(root.path().join("mirror/shard"), &bytes).unwrap();
        Self { root, bytes, warnings: Arc::default() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// The throttle makes the drives equally fast, so that both get work.
    fn disk(&self, mirror: &str) -> Disk {
        let warnings = self.warnings.clone();
        let warn = Arc::new(move |message: &str| warnings.lock().unwrap().push(message.to_owned()));
        Disk::new(Settings { mirrors: vec![self.path(mirror)], bytes_per_second: Some(400 * MIB as u64), warn })
    }

    fn open(&self) -> (Disk, FileId) {
        let disk = self.disk("mirror");
        let file = disk.open(self.path("shard"), true).unwrap();
        (disk, file)
    }

    /// Reads nearly all of the file, checks the bytes, and returns how many of them the primary was spared.
    #[track_caller]
    fn read(&self, (disk, file): &(Disk, FileId)) -> usize {
        let from_primary = || disk.statistics().drives.last().unwrap().bytes_read as usize;
        let before = from_primary();
        assert!(read(disk, *file, 5, LENGTH - 5).unwrap() == self.bytes[5..]);
        LENGTH.saturating_sub(from_primary() - before)
    }

    #[track_caller]
    fn read_until(&self, opened: &(Disk, FileId), reached: impl Fn(usize) -> bool) {
        assert!((0..100).any(|_| reached(self.read(opened))));
    }

    fn warned(&self) -> bool {
        !self.warnings.lock().unwrap().is_empty()
    }

    /// Flips a bit, and leaves the size and the time of writing as they were.
    fn damage(&self, name: &str, offset: usize) {
        let mut file = File::options().write(true).open(self.path(name)).unwrap();
        let written = file.metadata().unwrap().modified().unwrap();
        file.seek(SeekFrom::Start(offset as u64)).and_then(|_| file.write_all(&[self.bytes[offset] ^ 1])).unwrap();
        // Elsewhere nothing else records the change.
        if cfg!(unix) {
            file.set_modified(written).unwrap();
        }
    }

    #[track_caller]
    fn assert_one_warning(&self, part: &str) {
        let warnings = std::mem::take(&mut *self.warnings.lock().unwrap());
        assert!(warnings.len() == 1 && warnings[0].contains(part), "{warnings:?}");
    }

    /// Reads until every block has been checked.
    fn check_all(&self) {
        let all_marked = |_| fs::read(self.path("mirror/.dipper-checked/shard")).unwrap().ends_with(&[1; 21]);
        self.read_until(&self.open(), all_marked);
    }
}

#[test]
fn a_mirror_shares_the_reads_and_its_checks_are_remembered() {
    let scene = Scene::new();
    scene.check_all();
    let (disk, file) = scene.open();
    read(&disk, file, 0, 20 * BLOCK).unwrap();
    let statistics = disk.statistics();
    assert_eq!(statistics.bytes_read, 20 * BLOCK as u64, "nothing is checked again");
    assert!(statistics.drives[0].name.ends_with("mirror"));
    scene.read_until(&(disk, file), |spared| spared > LENGTH / 3);
    assert!(!scene.warned());
}

#[test]
fn a_mirror_works_without_its_record() {
    let scene = Scene::new();
    scene.check_all();
    fs::write(scene.path("mirror/.dipper-checked/shard"), "damaged").unwrap();
    scene.check_all();
    fs::remove_dir_all(scene.path("mirror/.dipper-checked")).unwrap();
    fs::write(scene.path("mirror/.dipper-checked"), "in the way").unwrap();
    scene.read_until(&scene.open(), |spared| spared > LENGTH / 3);
    assert!(!scene.warned());
}

#[test]
fn files_without_a_copy_come_from_the_primary() {
    let scene = Scene::new();
    fs::write(scene.path("other"), &scene.bytes).unwrap();
    let disk = scene.disk("mirror");
    for (name, mirrored) in [("other", true), ("shard", false)] {
        scene.read(&(disk.clone(), disk.open(scene.path(name), mirrored).unwrap()));
    }
    assert!(disk.statistics().drives[0].bytes_read == 0 && !scene.warned());

    let disk = scene.disk("absent");
    scene.read(&(disk.clone(), disk.open(scene.path("shard"), true).unwrap()));
    scene.assert_one_warning("absent: there is no such folder");
}

#[test]
fn another_size_header_or_end_is_found_at_once() {
    let scene = Scene::new();
    for offset in [LENGTH - 1, 3] {
        scene.damage("mirror/shard", offset);
        let opened = scene.open();
        opened.0.open(scene.path("shard"), true).unwrap();
        scene.assert_one_warning(&format!("at offset {offset};"));
        assert_eq!(scene.read(&opened), 0);
    }
    cut(&scene.path("mirror/shard"), 1000);
    assert_eq!(scene.read(&scene.open()), 0);
    scene.assert_one_warning("has 1000 bytes");
}

#[test]
fn one_wrong_bit_never_arrives_even_after_an_earlier_check() {
    let scene = Scene::new();
    scene.check_all();
    scene.damage("mirror/shard", UNSAMPLED);
    let opened = scene.open();
    assert!(!scene.warned());
    scene.read_until(&opened, |_| scene.warned());
    assert_eq!(scene.read(&opened), 0);
    drop(opened);
    scene.assert_one_warning(&format!("at offset {UNSAMPLED};"));
}

#[test]
fn a_changed_primary_is_compared_again() {
    let mut scene = Scene::new();
    scene.check_all();
    scene.damage("shard", UNSAMPLED);
    scene.bytes[UNSAMPLED] ^= 1;
    scene.read_until(&scene.open(), |_| scene.warned());
    scene.assert_one_warning("differs");
}

#[test]
fn the_parts_of_a_mirror_that_fails_or_changes_are_read_again() {
    for is_cut in [true, false] {
        let scene = Scene::new();
        scene.check_all();
        let opened = scene.open();
        if is_cut {
            cut(&scene.path("mirror/shard"), 0);
        } else {
            (0..20).for_each(|block| scene.damage("mirror/shard", block * BLOCK + 9));
        }
        assert_eq!(scene.read(&opened), 0);
        drop(opened);
        scene.assert_one_warning(if is_cut { "cut short" } else { "changed while it was in use" });
    }
}
