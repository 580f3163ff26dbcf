//! What Dipper keeps between runs: quantised weights, the use of experts and compiled kernels.
//!
//! ```text
//! ROOT/v1/FINGERPRINT/source.txt                the model's folder, for people
//! ROOT/v1/FINGERPRINT/usage.safetensors         F32 `usage` [expert layers, experts]
//! ROOT/v1/FINGERPRINT/int8/unit-N.safetensors   a U8 tensor for each matrix: its codes, then its scales
//! ROOT/v1/FINGERPRINT/int8/HASH.safetensors     the same for a unit of a phase, named by its matrices
//! ROOT/v1/FINGERPRINT-ADAPTERS/                 all that for a model with a set of adapters at their scales
//! ROOT/kernels-v1/HASH.cubin                    a CUDA kernel, in its back end's format
//! ```
//!
//! The fingerprint covers every shard's name, size, time of change and first bytes, so changed weights get a new folder.
//! A file takes its name only when it is complete and on disk.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use dipper_checkpoint::{Checkpoint, Dtype};
use dipper_ops::Format;
use serde_json::{Map, Value, json};
use tempfile::TempDir;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::plan::Size;
use crate::recipe::Updates;
use crate::{Error, Precision, Reporter, Result, StackSpec};

/// The format's version. A change to the layout or to the quantiser's results needs a new one.
const VERSION: &str = "v1";
/// The folder of compiled kernels, with their format's version.
const KERNELS: &str = "kernels-v1";
/// The start of the name of a folder that lives for one run.
const TEMPORARY: &str = "temporary-";
/// The sets of adapters whose entries are kept for one checkpoint. Each scale that is tried makes another.
const MOST_ADAPTED: usize = 2;

/// One matrix of a quantised unit.
#[derive(Clone, Copy)]
pub(crate) struct QuantisedMatrix<'a> {
    pub stack: &'a StackSpec,
    pub index: usize,
    pub format: Format,
}

impl<'a> QuantisedMatrix<'a> {
    /// Matrix `index` of a stack, if `precision` quantises it.
    pub fn of(stack: &'a StackSpec, index: usize, precision: Precision) -> Option<Self> {
        Some(Self { stack, index, format: precision.quantised_format(stack)? })
    }

    /// The tensor's name, which says everything that its bytes depend on.
    pub fn name(&self) -> String {
        let Self { stack, index, format } = *self;
        format!("{}[{}+{}].{format:?}", stack.tensors(index).0.name, stack.start(index), stack.cut_rows)
    }

    pub fn bytes(&self) -> usize {
        self.format.bytes(self.stack.rows(), self.stack.columns())
    }
}

/// How the file of a quantised unit is named.
#[derive(Clone, Copy)]
pub(crate) enum Naming {
    /// By the unit's index, for a checkpoint that is one model.
    Index,
    /// By its matrices, for a checkpoint from which several phases take units.
    Contents,
}

impl Naming {
    pub fn stem(self, unit: usize, matrices: &[QuantisedMatrix]) -> String {
        let names = || matrices.iter().map(QuantisedMatrix::name).collect::<String>();
        match self {
            Self::Index => format!("unit-{unit}"),
            Self::Contents => format!("{:032x}", xxh3_128(names().as_bytes())),
        }
    }
}

/// What is kept for one checkpoint.
pub(crate) struct Entry {
    path: PathBuf,
    source: PathBuf,
    /// For an entry with adapters, how the names of all such entries of its checkpoint begin.
    family: Option<String>,
}

/// A number that changes with the weights.
pub(crate) fn fingerprint(checkpoint: &Checkpoint) -> Result<u128> {
    let mut hasher = Xxh3::new();
    for path in checkpoint.shard_paths() {
        let mut describe = || {
            let file = File::open(path)?;
            let (metadata, mut start) = (file.metadata()?, Vec::new());
            let changed = metadata.modified()?.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
            file.take(1 << 16).read_to_end(&mut start)?;
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            let parts = [name, &metadata.len().to_le_bytes(), &changed.as_nanos().to_le_bytes(), &start];
            parts.iter().for_each(|part| hasher.update(part));
            Ok(())
        };
        describe().map_err(|cause| dipper_checkpoint::Error::Io { action: "read", path: path.clone(), cause })?;
    }
    Ok(hasher.digest128())
}

impl Entry {
    /// Names the entry of `checkpoint`. Nothing is written.
    pub fn of(root: &Path, checkpoint: &Checkpoint, updates: Option<&Updates>) -> Result<Self> {
        let folder = checkpoint.shard_paths().first().and_then(|path| path.parent()).unwrap_or(Path::new(""));
        let mut source = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
        let (mut name, mut family) = (format!("{:032x}", fingerprint(checkpoint)?), None);
        if let Some((updates, key)) = updates.zip(updates.and_then(Updates::key)) {
            source.as_mut_os_string().push(format!(" with {}", updates.names().join(", ")));
            name = format!("{}{key:032x}", family.insert(format!("{name}-")));
        }
        Ok(Self { path: root.join(VERSION).join(name), source, family })
    }

    fn create(&self) -> Result<()> {
        let note = self.path.join("source.txt");
        if let Some(family) = &self.family {
            self.make_way(family);
        } else if note.exists() {
            return Ok(());
        }
        let write =
            || fs::create_dir_all(&self.path).and_then(|()| fs::write(note, self.source.to_string_lossy().as_bytes()));
        write().map_err(Error::cache(&self.path))
    }

    /// Removes the entries of the other sets of adapters that were used longest ago. One that stays does no harm.
    fn make_way(&self, family: &str) {
        let entries = self.path.parent().into_iter().flat_map(children);
        let mut others: Vec<_> = entries.filter(|path| has_prefix(path, family) && *path != self.path).collect();
        others.sort_by_cached_key(|path| path.join("source.txt").metadata().and_then(|note| note.modified()).ok());
        others.iter().rev().skip(MOST_ADAPTED - 1).for_each(|path| drop(fs::remove_dir_all(path)));
    }

    /// The folder of the weights in one precision.
    pub fn quantised(&self, precision: Precision) -> Result<Folder> {
        self.create()?;
        let path = self.path.join(precision.name());
        fs::create_dir_all(&path).map_err(Error::cache(&path))?;
        Ok(Folder { path, _temporary: None })
    }

    /// The stored use of each expert, unless the file is missing or of no use.
    pub fn read_usage(&self, shape: [usize; 2]) -> Option<Vec<f32>> {
        let file = Checkpoint::open_named(&self.path, "usage").ok()?;
        let tensor = file.tensor("usage").ok().filter(|tensor| tensor.dtype == Dtype::F32 && tensor.shape == shape)?;
        let mut usage = vec![0.0f32; shape[0] * shape[1]];
        file.read_into(tensor.extent, bytemuck::cast_slice_mut(&mut usage)).ok()?;
        usage.iter().all(|count| count.is_finite() && *count >= 0.0).then_some(usage)
    }

    /// Stores the use of each expert.
    pub fn write_usage(&self, shape: [usize; 2], usage: &[f32]) -> Result<()> {
        self.create()?;
        let bytes: &[u8] = bytemuck::cast_slice(usage);
        let tensor = json!({ "dtype": "F32", "shape": shape, "data_offsets": [0, bytes.len()] });
        let path = self.path.join("usage.safetensors");
        write_atomically(&path, |file| {
            file.write_all(&[&header(Map::from_iter([("usage".into(), tensor)])), bytes].concat())
                .map_err(Error::cache(&path))
        })
    }
}

/// The cache's folder for what is computed from a library's weights, which is made if need be. Random weights have none.
pub fn folder_for(root: &Path, library: &crate::Library) -> Result<Option<PathBuf>> {
    let crate::Source::Files(checkpoint) = &library.source else { return Ok(None) };
    let entry = Entry::of(root, checkpoint, library.updates.as_deref())?;
    entry.create().map(|()| Some(entry.path))
}

/// A folder of quantised units.
pub(crate) struct Folder {
    path: PathBuf,
    /// For a folder that lives for one run: the lock that says that it is in use, and its remover.
    _temporary: Option<(File, TempDir)>,
}

impl Folder {
    /// A folder that goes when it is dropped. Those that killed runs left behind go now.
    pub fn temporary(root: &Path) -> Result<Self> {
        let create = || {
            fs::create_dir_all(root)?;
            // Held so that nobody sees a folder between its creation and its lock.
            let guard = File::create(root.join("lock"))?;
            guard.lock()?;
            for path in children(root).filter(|path| has_prefix(path, TEMPORARY)) {
                if File::create(path.join("in-use")).is_ok_and(|lock| lock.try_lock().is_ok()) {
                    fs::remove_dir_all(path)?;
                }
            }
            let folder = TempDir::with_prefix_in(TEMPORARY, root)?;
            let lock = File::create(folder.path().join("in-use"))?;
            lock.lock()?;
            Ok(Self { path: folder.path().to_owned(), _temporary: Some((lock, folder)) })
        };
        create().map_err(Error::cache(root))
    }

    /// Waits until no other Dipper writes here, and removes what a killed one left half written.
    pub fn lock_for_writing(&self, reporter: &dyn Reporter) -> Result<File> {
        let lock = || {
            let file = File::create(self.path.join("lock"))?;
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                reporter.warn("another Dipper is quantising this model; waiting for it");
            }
            file.lock()?;
            children(&self.path).filter(|path| has_prefix(path, TEMPORARY)).try_for_each(fs::remove_file)?;
            Ok(file)
        };
        lock().map_err(Error::cache(&self.path))
    }

    /// Fails unless the drive has room for `bytes`.
    pub fn check_room(&self, bytes: u64, precision: Precision) -> Result<()> {
        match fs4::available_space(&self.path) {
            Ok(free) if free < bytes => {
                let (bytes, free) = (Size(bytes), Size(free));
                let other_way =
                    if precision == Precision::Native { "" } else { " (--precision native keeps them as stored)" };
                let cause = format!("the quantised weights need {bytes}, and {free} is free{other_way}");
                Err(Error::cache(&self.path)(io::Error::other(cause)))
            }
            _ => Ok(()),
        }
    }

    /// Opens a unit if it is here with exactly these matrices.
    pub fn open_unit(&self, stem: &str, matrices: &[QuantisedMatrix]) -> Option<Checkpoint> {
        let file = Checkpoint::open_named(&self.path, stem).ok()?;
        let is_here = |matrix: &QuantisedMatrix| {
            file.tensor(&matrix.name()).is_ok_and(|tensor| tensor.extent.length == matrix.bytes() as u64)
        };
        matrices.iter().all(is_here).then_some(file)
    }

    /// Writes a unit. `produce` hands a matrix's bytes to a sink, in pieces with their offsets; `confirm` has the last word.
    pub fn write_unit(
        &self,
        stem: &str,
        matrices: &[QuantisedMatrix],
        mut produce: impl FnMut(QuantisedMatrix, &mut dyn FnMut(usize, &[u8]) -> Result<()>) -> Result<()>,
        confirm: impl FnOnce() -> Result<()>,
    ) -> Result<Checkpoint> {
        let (mut tensors, mut starts, mut end) = (Map::new(), Vec::new(), 0);
        for matrix in matrices {
            let offsets = [end, end + matrix.bytes()];
            tensors.insert(matrix.name(), json!({ "dtype": "U8", "shape": [matrix.bytes()], "data_offsets": offsets }));
            starts.push(end);
            end = offsets[1];
        }
        let header = header(tensors);
        let path = self.path.join(format!("{stem}.safetensors"));
        write_atomically(&path, |file| {
            let mut write_at = |offset: usize, bytes: &[u8]| {
                file.seek(SeekFrom::Start(offset as u64))
                    .and_then(|_| file.write_all(bytes))
                    .map_err(Error::cache(&path))
            };
            write_at(0, &header)?;
            for (matrix, start) in matrices.iter().zip(starts) {
                produce(*matrix, &mut |offset, bytes| write_at(header.len() + start + offset, bytes))?;
            }
            confirm()
        })?;
        Ok(Checkpoint::open_named(&self.path, stem)?)
    }
}

/// A safetensors header, padded so that the data starts on a page.
fn header(mut tensors: Map<String, Value>) -> Vec<u8> {
    tensors.insert("__metadata__".into(), json!({ "dipper_cache": VERSION }));
    let mut text = Value::Object(tensors).to_string().into_bytes();
    text.resize((text.len() + 8).next_multiple_of(4096) - 8, b' ');
    [&(text.len() as u64).to_le_bytes(), &text[..]].concat()
}

fn write_atomically(path: &Path, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::with_prefix_in(TEMPORARY, folder).map_err(Error::cache(folder))?;
    write(file.as_file_mut())?;
    file.as_file().sync_all().map_err(Error::cache(path))?;
    file.persist(path).map(drop).map_err(|failure| Error::cache(path)(failure.error))
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|child| child.path())
}

fn has_prefix(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

fn bytes_under(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => children(path).map(|child| bytes_under(&child)).sum(),
        other => other.map_or(0, |metadata| metadata.len()),
    }
}

/// One part of the cache: a model's, a run's, or the kernels.
#[derive(Debug, serde::Serialize)]
pub struct Listing {
    /// Its folder in the cache.
    pub path: PathBuf,
    /// The model that it was made from; none for a run's temporary files, and for kernels.
    pub source: Option<PathBuf>,
    /// The precisions that it holds.
    pub precisions: Vec<Precision>,
    /// Its size.
    pub bytes: u64,
}

impl Listing {
    /// Whether it holds compiled kernels.
    pub fn is_kernels(&self) -> bool {
        self.path.ends_with(KERNELS)
    }

    /// Deletes it. All of it can be made again.
    pub fn remove(&self) -> Result<()> {
        fs::remove_dir_all(&self.path).map_err(Error::cache(&self.path))
    }
}

/// The bytes that are free on the drive of the cache under `root`, which need not exist yet.
pub fn free_bytes(root: &Path) -> Option<u64> {
    root.ancestors().find_map(|folder| fs4::available_space(folder).ok())
}

/// Where the cache under `root` keeps compiled kernels.
pub fn kernels(root: &Path) -> PathBuf {
    root.join(KERNELS)
}

/// What the cache under `root` holds.
pub fn list(root: &Path) -> Vec<Listing> {
    let mut folders: Vec<_> =
        children(&root.join(VERSION)).chain(children(root).filter(|path| has_prefix(path, TEMPORARY))).collect();
    folders.sort();
    folders.push(kernels(root));
    let describe = |path: PathBuf| Listing {
        source: fs::read_to_string(path.join("source.txt")).ok().map(PathBuf::from),
        precisions: [Precision::Native, Precision::Int8, Precision::Fp8, Precision::Int4]
            .into_iter()
            .filter(|kept| path.join(kept.name()).is_dir())
            .collect(),
        bytes: bytes_under(&path),
        path,
    };
    folders.into_iter().filter(|path| path.is_dir()).map(describe).collect()
}
