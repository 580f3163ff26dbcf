use std::fs;
use std::io::Write;
use std::path::Path;

use dipper_media::Replacement;

use crate::{assert_refused, names_in};

fn replace(path: &Path, text: &str) -> Replacement {
    let mut replacement = Replacement::create(path).unwrap();
    replacement.file().write_all(text.as_bytes()).unwrap();
    replacement
}

#[test]
fn the_older_file_stays_until_the_new_one_is_finished() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("latents");
    fs::write(&path, "old").unwrap();
    drop(replace(&path, "dropped"));
    let replacement = replace(&path, "new");
    assert_eq!([&*path, replacement.path()].map(|path| fs::read_to_string(path).unwrap()), ["old", "new"]);
    replacement.finish().unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), "new");
    assert_eq!(names_in(folder.path()), ["latents"]);
}

#[test]
fn a_path_that_cannot_be_written_fails_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let locked = folder.path().join("locked");
    let mut permissions = fs::File::create(&locked).unwrap().metadata().unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&locked, permissions).unwrap();
    let long = "x".repeat(300);
    let cases = [
        (".", "a folder"),
        ("new/", "a folder"),
        ("new/.", "a folder"),
        ("missing/file", "does not exist"),
        ("locked", "read-only"),
        ("locked/file", ""),
        (&long, ""),
    ];
    for (name, reason) in cases {
        let path = folder.path().join(name);
        assert_refused(Replacement::create(&path), &path, reason);
    }
    assert_eq!(names_in(folder.path()), ["locked"]);
}

#[test]
#[cfg(unix)]
fn links_are_followed_and_permissions_kept() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = tempfile::tempdir().unwrap();
    let [link, target, plain, ring, socket] =
        ["link", "target", "plain", "ring", "socket"].map(|name| folder.path().join(name));
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    symlink("target", &link).unwrap();
    replace(&link, "first").finish().unwrap();
    fs::write(&plain, "").unwrap();
    assert_eq!(mode(&target), mode(&plain));
    fs::set_permissions(&target, fs::Permissions::from_mode(0o600)).unwrap();
    replace(&link, "second").finish().unwrap();
    assert_eq!((link.is_symlink(), mode(&target), fs::read(&target).unwrap()), (true, 0o600, b"second".to_vec()));

    symlink("ring", &ring).unwrap();
    assert_refused(Replacement::create(&ring), &ring, "symbolic links");
    std::os::unix::net::UnixListener::bind(&socket).unwrap();
    assert_refused(Replacement::create(&socket), &socket, "a device or a pipe");
}
