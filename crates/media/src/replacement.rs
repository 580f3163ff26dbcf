//! Files that take their name only when they are whole.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::Result;
use crate::error::{Outcome, ensure, writing};

/// How the names of unfinished files begin.
pub(crate) const UNFINISHED: &str = ".dipper-";

/// A file in the making, beside its final name, so that an older file of that name is never half overwritten.
/// Dropping it removes it.
#[derive(Debug)]
pub struct Replacement {
    /// The path as the user gave it, for messages.
    name: PathBuf,
    target: PathBuf,
    file: NamedTempFile,
}

impl Replacement {
    /// Starts a file. A path that cannot be written fails now, before the work.
    ///
    /// A link is followed, and an older file hands on its permissions.
    pub fn create(path: &Path) -> Result<Self> {
        writing(path, || {
            let permissions = match path.metadata() {
                Ok(old) => {
                    ensure!(old.is_file(), "it is a folder, a device or a pipe; name a file");
                    ensure!(!old.permissions().readonly(), "it is read-only; choose another name");
                    Some(old.permissions())
                }
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                Err(error) => return Err(error.into()),
            };
            let target = resolve(path)?;
            let folder = folder_of(&target);
            ensure!(folder.is_dir(), "the folder {} does not exist; create it first", folder.display());
            let file = unfinished_file(folder)
                .map_err(|error| format!("no file can be made in {}: {}", folder.display(), error.kind()))?;
            if let Some(permissions) = permissions {
                // Some file systems have no permissions to set.
                file.as_file().set_permissions(permissions).ok();
            }
            Ok(Self { name: path.to_owned(), target, file })
        })
    }

    /// The unfinished file.
    pub fn file(&mut self) -> &mut File {
        self.file.as_file_mut()
    }

    /// Where the unfinished file is, for a writer that wants a name.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Flushes the file to its drive and gives it its final name.
    pub fn finish(self) -> Result<()> {
        writing(&self.name, || {
            self.file.as_file().sync_all()?;
            self.file.persist(&self.target).map_err(|failure| failure.error)?;
            Ok(())
        })
    }

    /// Another temporary file on the same drive.
    pub(crate) fn scratch(&self) -> io::Result<NamedTempFile> {
        unfinished_file(folder_of(&self.target))
    }
}

/// The absolute path at the end of any links, which need not exist yet. The caller has ruled out a loop.
fn resolve(path: &Path) -> Outcome<PathBuf> {
    // `file_name` overlooks a closing `/` or `/.`.
    let names_file =
        path.file_name().is_some_and(|name| path.as_os_str().as_encoded_bytes().ends_with(name.as_encoded_bytes()));
    ensure!(names_file, "that is a folder's name; name a file");
    match path.read_link() {
        Ok(link) => resolve(&folder_of(path).join(link)),
        Err(_) => Ok(std::path::absolute(path)?),
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn unfinished_file(folder: &Path) -> io::Result<NamedTempFile> {
    // Through `File`, so that the result has the permissions of any new file.
    tempfile::Builder::new().prefix(UNFINISHED).make_in(folder, |path| File::create_new(path))
}
