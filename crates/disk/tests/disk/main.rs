//! The reader, used as the other crates use it.

mod mirrors;
mod queues;
mod reads;

use std::fs;
use std::path::Path;

use dipper_disk::{Arena, Disk, FileId, Layout, Outcome, Piece, Priority, Result, Slot};
use tempfile::TempDir;

const MIB: usize = 1 << 20;

/// A folder on the build's drive, since the usual temporary one is often in memory.
fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn write_random(path: &Path, length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    fs::write(path, &bytes).unwrap();
    bytes
}

fn cut(path: &Path, length: u64) {
    fs::File::options().write(true).open(path).unwrap().set_len(length).unwrap();
}

fn slot(bytes: usize) -> Slot {
    Arena::new(bytes, 1).unwrap().slots.remove(0)
}

fn layout(file: FileId, offset: u64, length: usize) -> Layout {
    Layout::new(&[Piece { file, offset, length }])
}

fn read(disk: &Disk, file: FileId, offset: u64, length: usize) -> Result<Vec<u8>> {
    let (mut queue, layout) = (disk.queue(), layout(file, offset, length));
    queue.submit(7, &layout, slot(layout.bytes()), Priority::Needed);
    let done = queue.wait().unwrap();
    assert!(done.tag == 7 && queue.wait().is_none());
    assert_eq!(done.outcome?, Outcome::Read);
    Ok(done.slot.as_ref()[layout.range(0)].to_vec())
}

/// Asserts that `result` is an error whose message holds every one of `parts`.
#[track_caller]
fn assert_refused<T>(result: Result<T>, parts: &[&str]) {
    let message = result.err().expect("should have been refused").to_string();
    for part in parts {
        assert!(message.contains(part), "{message:?} lacks {part:?}");
    }
}
