//! A fault ends its process, so each test runs itself again as a child.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output};
use std::{env, hint, thread};

use dipper_checkpoint::{Checkpoint, Extent, report_cut_files};

use crate::shard_of;

const FOLDER_VARIABLE: &str = "DIPPER_TEST_CHILD_FOLDER";
const OFFSET: usize = 700_123;

/// Runs `fault` in a child, on an open shard of one mebibyte.
fn in_child(test: &str, fault: impl FnOnce(&Path, File)) -> Output {
    if let Some(folder) = env::var_os(FOLDER_VARIABLE) {
        report_cut_files();
        report_cut_files();
        let path = Path::new(&folder).join("model.safetensors");
        fault(folder.as_ref(), File::options().read(true).write(true).open(path).unwrap());
        panic!("no fault happened");
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("model.safetensors"), shard_of("a", &vec![1; 1 << 20])).unwrap();
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", test]).env(FOLDER_VARIABLE, folder.path()).current_dir(&folder).output().unwrap()
}

#[test]
fn a_cut_shard_is_named_once() {
    let output = in_child("cut_files::a_cut_shard_is_named_once", |folder, file| {
        let byte =
            Checkpoint::open(folder).unwrap().map(Extent { shard: 0, offset: OFFSET as u64, length: 1 }).unwrap();
        file.set_len(100).unwrap();
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| hint::black_box(byte[0]));
            }
        });
    });
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert_eq!(message.matches(&format!("model.safetensors: cannot read offset {OFFSET}:")).count(), 1, "{message}");
}

#[test]
fn another_fault_still_kills() {
    let output = in_child("cut_files::another_fault_still_kills", |folder, file| {
        // The next mapping is likely to get the addresses that this one gives back.
        drop(Checkpoint::open(folder).unwrap().map(Extent { shard: 0, offset: 0, length: 1 }));
        // SAFETY: the fault is the point, and this process exists only to meet it.
        let pages = unsafe { memmap2::Mmap::map(&file) }.unwrap();
        file.set_len(100).unwrap();
        hint::black_box(pages[OFFSET]);
    });
    assert_eq!(output.status.signal(), Some(libc::SIGBUS));
}
