//! The open files, their drives and the drives' workers.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use serde::Serialize;

use crate::meter::Meter;
use crate::mirror::{Mirror, Replica};
use crate::schedule::{DEPTH, Drive, OpenFile, Part, Schedule};
use crate::source::Source;
use crate::worker::{Shared, State};
use crate::{Arena, BLOCK, Error, Layout, Queue, Result};

/// How a [`Disk`] reads.
#[derive(Clone)]
pub struct Settings {
    /// Folders with copies of some or all of the files, under the same file names. Each counts as a drive.
    ///
    /// A mirror serves only the blocks of 4 MiB that were found equal to the primary's, byte for byte. Samples are
    /// compared when a file is opened, and every other block when it is first read, which costs the primary no second
    /// read. So a new mirror gains speed as it is used. The results are kept in its `.dipper-checked` folder, if that
    /// can be written, and hold until either file's size, times or inode change. A mirror that differs, changes or
    /// fails is dropped with one warning, and its reads are done again elsewhere.
    ///
    /// Not detected: bytes that change after their check while the file's times do not, as on a decaying drive, and
    /// damage that the primary shares. A drive that hangs without an error holds up the parts that it has taken.
    pub mirrors: Vec<PathBuf>,
    /// Holds each drive to this rate, for benchmarks. 0 is no limit.
    pub bytes_per_second: Option<u64>,
    /// Takes warnings, on any thread.
    pub warn: Arc<dyn Fn(&str) + Send + Sync>,
}

impl Default for Settings {
    /// No mirrors, and so no warnings; no throttle.
    fn default() -> Self {
        Self { mirrors: Vec::new(), bytes_per_second: None, warn: Arc::new(|_| {}) }
    }
}

/// A file of the [`Disk`] that opened it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId(u64);

/// Totals since the [`Disk`] was made.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Statistics {
    /// Bytes asked of the drives, with rounding and the checks of mirrors.
    pub bytes_read: u64,
    /// The time with any read in flight.
    pub busy_seconds: f64,
    /// Whether the reads of every file bypass the page cache: the mode obtained, not the one asked for.
    pub direct: bool,
    /// The mirrors, then the devices in the order of their first files.
    pub drives: Vec<DriveStatistics>,
}

/// One drive's share of the [`Statistics`].
#[derive(Clone, Debug, Serialize)]
pub struct DriveStatistics {
    /// The mirror's folder, or the real folder of the device's first file.
    pub name: String,
    /// Bytes asked of this drive.
    pub bytes_read: u64,
    /// Its rate while it had a read in flight; 0 before the first.
    pub bytes_per_second: f64,
}

/// Reads files from several drives at once. Clones share the files and the drives.
#[derive(Clone)]
pub struct Disk(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    throttle: Option<u64>,
    mirrors: Vec<Arc<Mirror>>,
    /// Locked before the shared state, never after.
    catalogue: Mutex<Catalogue>,
}

#[derive(Default)]
struct Catalogue {
    files: HashMap<FileId, Arc<OpenFile>>,
    drive_of_device: HashMap<String, usize>,
    /// By drive, from its first file on.
    workers: HashMap<usize, Vec<JoinHandle<()>>>,
}

/// A number that no other file or queue in this process has.
fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

impl Disk {
    /// The most memory that each mirror takes, for its checks.
    pub const BYTES_PER_MIRROR: usize = (DEPTH + 1) * 2 * BLOCK;

    /// A disk with no files yet. It warns of each mirror that is not a folder.
    pub fn new(settings: Settings) -> Self {
        let (throttle, now) = (settings.bytes_per_second.filter(|&rate| rate > 0), Instant::now());
        let state = State { schedule: Schedule::default(), meter: Meter::new(now), closing: false };
        let shared = Arc::new(Shared { state: Mutex::new(state), warn: settings.warn });
        let mut mirrors: Vec<Arc<Mirror>> = Vec::new();
        for folder in settings.mirrors {
            let mut drive = Drive::new(folder.display().to_string(), throttle, now);
            let mirror = Mirror { folder, drive: mirrors.len(), dropped: AtomicBool::new(false) };
            match Arena::new(2 * BLOCK, DEPTH) {
                _ if !mirror.folder.is_dir() => {
                    shared
                        .drop_mirror(&mirror, "there is no such folder; check the path, and that its drive is mounted");
                }
                Err(error) => shared.drop_mirror(&mirror, &error.to_string()),
                Ok(arena) => {
                    drive.buffers = arena.slots;
                    shared.lock().schedule.drives.push(drive);
                    mirrors.push(Arc::new(mirror));
                }
            }
        }
        Self(Arc::new(Inner { shared, throttle, mirrors, catalogue: Mutex::default() }))
    }

    /// Opens a file. If it is `mirrored`, the mirrors' files with the file name of `path` are its copies.
    pub fn open(&self, path: impl AsRef<Path>, mirrored: bool) -> Result<FileId> {
        let path = path.as_ref();
        let primary = Source::open(path)?;
        let mut replicas = Vec::new();
        for mirror in self.0.mirrors.iter().filter(|mirror| mirrored && !mirror.dropped.load(Relaxed)) {
            match Replica::open(mirror, &primary) {
                Ok(replica) => replicas.extend(replica),
                Err(reason) => self.shared().drop_mirror(mirror, &reason),
            }
        }
        let mut catalogue = self.catalogue();
        let drive = *catalogue.drive_of_device.entry(primary.device.clone()).or_insert_with(|| self.add_drive(path));
        for drive in replicas.iter().map(|replica| replica.mirror.drive).chain([drive]) {
            let workers = catalogue.workers.entry(drive).or_default();
            for worker in workers.len()..DEPTH {
                let (shared, builder) = (self.0.shared.clone(), thread::Builder::new().name("dipper-disk".into()));
                workers
                    .push(builder.spawn(move || shared.work(drive, worker)).map_err(Error::io("start reading", path))?);
            }
        }
        let id = FileId(unique());
        catalogue.files.insert(id, Arc::new(OpenFile { primary, drive, replicas }));
        Ok(id)
    }

    fn add_drive(&self, first_file: &Path) -> usize {
        let real = first_file.canonicalize().unwrap_or_else(|_| first_file.to_owned());
        let name = real.parent().unwrap_or(&real).display().to_string();
        let drives = &mut self.shared().lock().schedule.drives;
        drives.push(Drive::new(name, self.0.throttle, Instant::now()));
        drives.len() - 1
    }

    /// A new client of the drives, with its own tags and completions.
    pub fn queue(&self) -> Queue {
        Queue::new(self.clone(), unique())
    }

    /// The totals so far.
    pub fn statistics(&self) -> Statistics {
        let direct = self.catalogue().files.values().all(|file| {
            file.primary.is_direct() && file.replicas.iter().all(|replica| replica.is_direct() || !replica.is_live())
        });
        let (state, now) = (self.shared().lock(), Instant::now());
        let drives = state.schedule.drives.iter().map(|Drive { name, meter, .. }| DriveStatistics {
            name: name.clone(),
            bytes_read: meter.bytes,
            bytes_per_second: meter.bytes as f64 / meter.busy_seconds(now).max(1e-9),
        });
        let (bytes_read, busy_seconds) = (state.meter.bytes, state.meter.busy_seconds(now));
        Statistics { bytes_read, busy_seconds, direct, drives: drives.collect() }
    }

    /// Cuts a layout's runs at the ends of blocks, after checking that they fit their files and the slot.
    pub(crate) fn parts(&self, layout: &Layout, slot_bytes: usize) -> Result<Vec<Part>> {
        let (catalogue, mut parts) = (self.catalogue(), Vec::new());
        if layout.bytes() > slot_bytes {
            let bytes = layout.bytes();
            return Err(Error::Request(format!("a read of {bytes} bytes needs a larger slot than {slot_bytes} bytes")));
        }
        for run in &layout.runs {
            let file = catalogue.files.get(&run.file);
            let file =
                file.ok_or_else(|| Error::Request("a file must be read through the disk that opened it".into()))?;
            if run.end > file.primary.size {
                return Err(Error::Cut { path: file.primary.path.clone(), offset: file.primary.size.max(run.start) });
            }
            let mut offset = run.start;
            while offset < run.end {
                let end = run.end.min((offset + 1).next_multiple_of(BLOCK as u64));
                let position = run.position + (offset - run.start) as usize;
                parts.push(Part { file: file.clone(), offset, required: (end - offset) as usize, position });
                offset = end;
            }
        }
        Ok(parts)
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    fn catalogue(&self) -> MutexGuard<'_, Catalogue> {
        self.0.catalogue.lock().expect("nothing panics with this lock")
    }
}

impl Drop for Inner {
    /// Every queue is gone, so only the parts in flight are waited for.
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.closing = true;
        state.schedule.drives.iter().for_each(|drive| drive.wake.notify_all());
        drop(state);
        if let Ok(catalogue) = self.catalogue.get_mut() {
            for worker in catalogue.workers.drain().flat_map(|(_, workers)| workers) {
                let _ = worker.join();
            }
        }
    }
}
