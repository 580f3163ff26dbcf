//! Where an input comes from. No address is ever fetched, and no path is opened outside the folders that are allowed.

use std::io;
use std::path::{Component, Path, PathBuf};

use axum::body::Bytes;
use percent_encoding::percent_decode_str;

use crate::data_uri;
use crate::error::Result;
use crate::fields::Field;

pub enum Source {
    Sent(Bytes),
    File(PathBuf),
}

/// The folders whose files a request may name. By default there is none.
#[derive(Default)]
pub struct AllowedFiles {
    /// Each as it was named, and with its links resolved.
    folders: Vec<[PathBuf; 2]>,
}

impl AllowedFiles {
    /// Adds a folder, with all that is below it.
    pub fn allow(&mut self, folder: &Path) -> io::Result<()> {
        folder.read_dir()?;
        self.folders.push([std::path::absolute(folder)?, folder.canonicalize()?]);
        Ok(())
    }

    /// The name is judged before the disk is asked, and again after its links are resolved.
    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let is_within = |path: &Path| self.folders.iter().flatten().any(|folder| path.starts_with(folder));
        if !is_within(path) || path.components().any(|component| component == Component::ParentDir) {
            return None;
        }
        path.canonicalize().ok().filter(|real| is_within(real) && real.is_file())
    }

    /// Reads a data URI, a `file:` URI or an absolute path.
    pub(super) fn source(&self, field: &Field) -> Result<Source> {
        let uri = field.value.as_str().ok_or_else(|| field.refuse("must be a string"))?.trim();
        let after = |scheme: &str| {
            uri.split_at_checked(scheme.len()).filter(|(start, _)| start.eq_ignore_ascii_case(scheme)).map(|it| it.1)
        };
        if let Some(data) = data_uri::decode(uri) {
            return data.map(|bytes| Source::Sent(bytes.into())).map_err(|problem| field.refuse(problem));
        }
        let path = match after("file://").map(|path| percent_decode_str(path).decode_utf8_lossy()) {
            Some(path) if cfg!(windows) => path.trim_start_matches('/').into(),
            Some(path) => path.into_owned(),
            None if uri.contains("://") => {
                return Err(field.refuse("is an address, and this server fetches none; send a data URI or an upload"));
            }
            None => uri.into(),
        };
        // One answer for all, so that it does not tell which files exist elsewhere.
        self.resolve(Path::new(&path)).map(Source::File).ok_or_else(|| {
            field.refuse("must be a data URI, or the full path of a file in a folder that --allow-files names")
        })
    }
}
