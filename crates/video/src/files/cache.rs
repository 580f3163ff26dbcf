//! Keeps prompt embeddings and AdaLN tables between runs, so that another seed reads neither network again.
//!
//! Each is `KIND-KEY.safetensors`, with one tensor `values`, in the cache's folder of the weights that made it.

use std::fs::File;
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use dipper_stream::{Reporter, stored};
use xxhash_rust::xxh3::Xxh3;

use super::tensors::{self, Notes, TensorReader};
use crate::{Planned, Result, Runner};

/// Beyond this much of a kind in a folder, those that were used longest ago go. It holds ten tables of 20 steps.
const MOST_BYTES: u64 = 4 << 30;

/// The place of one result.
pub(crate) struct Shelf {
    kind: &'static str,
    /// None if nothing is kept.
    path: Option<PathBuf>,
    reporter: Arc<dyn Reporter>,
}

impl Shelf {
    /// The place of what `phase`, perhaps after an `earlier` one, makes of `inputs` on this device.
    pub fn new(
        kind: &'static str,
        runner: &Runner,
        phase: &Planned,
        earlier: Option<&Planned>,
        inputs: impl Hash,
    ) -> Self {
        let (options, device) = (&runner.options, runner.backend.device());
        let folder = |phase: &Planned| stored::folder_for(&options.cache_root, &phase.library);
        let find = || -> dipper_stream::Result<Option<PathBuf>> {
            let mut hasher = Xxh3::new();
            let earlier = earlier.map(folder).transpose()?.flatten();
            // Devices and kernels round differently, and a run must not depend on what ran before it.
            let kernels = (device.kind.name(), (!device.bit_exact).then_some(&device.description), &runner.plain);
            let arithmetic = (phase.plan.precision.name(), kernels, env!("CARGO_PKG_VERSION"));
            (inputs, earlier.as_deref().and_then(Path::file_name), arithmetic).hash(&mut hasher);
            Ok(folder(phase)?.map(|folder| folder.join(format!("{kind}-{:032x}.safetensors", hasher.digest128()))))
        };
        let warn = |error| options.reporter.warn(&format!("{error}. Going on without it."));
        let path = options.keep_cache.then(find).and_then(|found| found.map_err(warn).ok()?);
        Self { kind, path, reporter: options.reporter.clone() }
    }

    /// What is kept here, or else what `make` gives, which is then kept. A file that is of no use is made again.
    pub fn find_or_make(self, shape: [usize; 2], make: impl FnOnce() -> Result<Vec<f32>>) -> Result<Vec<f32>> {
        let Some(path) = &self.path else { return make() };
        let checksum = |values: &[f32]| format!("{:016x}", xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(values)));
        let found = TensorReader::open(path).and_then(|mut file| Ok((file.read("values", &shape)?, file.notes())));
        if let Some((values, _)) = found.ok().filter(|(values, notes)| notes.get("checksum") == Some(&checksum(values)))
        {
            // Only the order of eviction depends on this.
            let _ = File::options().append(true).open(path).and_then(|file| file.set_modified(SystemTime::now()));
            return Ok(values);
        }
        let values = make()?;
        match tensors::write(
            path,
            &[("values", &shape, &values)],
            &Notes::from([("checksum".into(), checksum(&values))]),
        ) {
            Ok(()) => path.parent().into_iter().for_each(|folder| evict(folder, self.kind, MOST_BYTES)),
            Err(error) => self.reporter.warn(&format!("{error}. The next run will compute it again.")),
        }
        Ok(values)
    }
}

/// Removes the oldest files of a kind beyond `most_bytes`, but never the newest.
fn evict(folder: &Path, kind: &str, most_bytes: u64) {
    let files = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let files = files.filter(|file| file.file_name().to_string_lossy().starts_with(kind));
    let describe = |file: std::fs::DirEntry| {
        file.metadata().and_then(|found| Ok((found.modified()?, found.len(), file.path()))).ok()
    };
    let mut files: Vec<_> = files.filter_map(describe).collect();
    files.sort();
    let mut total: u64 = files.iter().map(|(_, bytes, _)| bytes).sum();
    files.pop();
    for (_, bytes, path) in files {
        if total > most_bytes && std::fs::remove_file(path).is_ok() {
            total -= bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_oldest_of_a_kind_go_first_and_the_newest_stays() {
        let folder = tempfile::tempdir().unwrap();
        let names = ["adaln-0", "prompt-b", "prompt-c", "prompt-a"];
        for (age, name) in names.iter().enumerate() {
            let file = File::create(folder.path().join(name)).unwrap();
            file.set_len(10)
                .and_then(|()| file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(age as u64)))
                .unwrap();
        }
        let kept_under = |most_bytes| {
            evict(folder.path(), "prompt", most_bytes);
            names.map(|name| folder.path().join(name).exists())
        };
        assert_eq!([30, 29, 0].map(kept_under), [[true; 4], [true, false, true, true], [true, false, false, true]]);
    }
}
