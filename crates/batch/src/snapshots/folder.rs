//! Pieces on disk, one in each file `FOLDER/v1/HASH.snapshot`. Numbers are little-endian.
//!
//! | Bytes | Content |
//! |---|---|
//! | 16 | `DIPPER-SNAPSHOT`, then the format's version |
//! | 32 | SHA-256 of what the values depend on: Dipper's version, the weights, the config and the precision |
//! | 8 + 32 | The prefix: its length and its digest |
//! | 1 | 0 for cache entries, 1 for recurrent state |
//! | 2 + 16 each | The number of keys, then the keys |
//! | 4 each | The values, F32 |
//! | 8 | XXH3 of the values, seeded with XXH3 of all before them |
//!
//! `HASH` is the start of the SHA-256 of all before the values. A file gets its name only when it is complete, and its
//! time of change is that of its last use. It is not synced: after a power cut the checksum tells.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use dipper_stream::Reporter;
use dipper_text::Model;
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::label::{BLOCK, Key, Kind, Label, Prefix};
use crate::{DiskOptions, Error};

/// The format's version, as a folder and at the end of a file's signature.
const VERSION: &str = "v1";
const SIGNATURE: &[u8; 16] = b"DIPPER-SNAPSHOT1";
const EXTENSION: &str = "snapshot";
const TEMPORARY: &str = "temporary-";

type Identity = [u8; 32];

pub struct Folder {
    path: PathBuf,
    identity: Identity,
    pub most_bytes: u64,
    /// The files of other models and precisions, with their sizes. The one used longest ago is last.
    foreign: Vec<(PathBuf, u64)>,
    _lock: File,
}

impl DiskOptions {
    /// Tries the folder, so that a wrong one is refused before a model takes minutes to load.
    pub fn check(&self) -> Result<(), Error> {
        claim(&self.folder.join(VERSION)).map(drop).map_err(|cause| Error::Failed(self.refusal(cause)))
    }

    fn refusal(&self, cause: io::Error) -> String {
        format!("cannot keep snapshots in {}: {cause}; name another --snapshot-dir", self.folder.display())
    }
}

impl Folder {
    /// Opens a folder for this process alone, and lists this model's pieces with the times of their last use.
    pub fn open(
        options: &DiskOptions,
        model: &Model,
        reporter: &dyn Reporter,
    ) -> Result<(Self, Vec<(Label, SystemTime)>), String> {
        let path = options.folder.join(VERSION);
        let refusal = |cause| options.refusal(cause);
        let lock = claim(&path).map_err(refusal)?;
        let identity = identity(options, model)?;
        let (mut own, mut foreign) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(&path).map_err(refusal)?.flatten() {
            let file = entry.path();
            if entry.file_name().as_encoded_bytes().starts_with(TEMPORARY.as_bytes()) {
                let _ = fs::remove_file(file);
            } else if file.extension().is_some_and(|extension| extension == EXTENSION) {
                match describe(&file) {
                    Ok((owner, label, _, used)) if owner == identity => own.push((label, used)),
                    Ok((_, _, bytes, used)) => foreign.push((used, file, bytes)),
                    Err(cause) => {
                        reporter.warn(&passed_over(&file, &cause));
                        let _ = fs::remove_file(file);
                    }
                }
            }
        }
        foreign.sort();
        let foreign = foreign.into_iter().rev().map(|(_, file, bytes)| (file, bytes)).collect();
        Ok((Self { path, identity, most_bytes: options.most_bytes, foreign, _lock: lock }, own))
    }

    pub fn foreign_bytes(&self) -> u64 {
        self.foreign.iter().map(|(_, bytes)| bytes).sum()
    }

    /// Removes other models' files until they take no more than `most`.
    pub fn limit_foreign(&mut self, most: u64) {
        let mut held = self.foreign_bytes();
        while let Some((file, bytes)) = self.foreign.pop_if(|_| held > most) {
            let _ = fs::remove_file(file);
            held -= bytes;
        }
    }

    fn file_of(&self, label: &Label) -> PathBuf {
        self.path.join(file_name(&header(&self.identity, label)))
    }

    pub fn write(&self, label: &Label, values: &[f32], used: SystemTime) -> Result<(), String> {
        let (header, values) = (header(&self.identity, label), bytemuck::cast_slice(values));
        let write = || {
            // Only its owner can read a temporary file.
            let mut file = tempfile::NamedTempFile::with_prefix_in(TEMPORARY, &self.path)?;
            [&header[..], values, &checksum(&header, values)].iter().try_for_each(|part| file.write_all(part))?;
            file.as_file().set_modified(used)?;
            file.persist(self.file_of(label)).map(drop).map_err(io::Error::from)
        };
        write().map_err(|cause| format!("cannot write a snapshot in {}: {cause}", self.path.display()))
    }

    /// Reads and checks a piece of `count` values.
    pub fn read(&self, label: &Label, count: usize) -> Result<Vec<f32>, String> {
        let (path, expected) = (self.file_of(label), header(&self.identity, label));
        let read = || {
            let (mut file, mut header, mut values) = (File::open(&path)?, vec![0; expected.len()], vec![0.0f32; count]);
            if file.metadata()?.len() != (header.len() + size_of_val(&*values) + size_of::<u64>()) as u64 {
                return Err(io::Error::other("it has the wrong length"));
            }
            file.read_exact(&mut header)?;
            file.read_exact(bytemuck::cast_slice_mut(&mut values))?;
            let is_sound = header == expected && take(&mut file)? == checksum(&header, bytemuck::cast_slice(&values));
            if is_sound { Ok(values) } else { Err(io::Error::other("its checksum is wrong")) }
        };
        read().map_err(|cause| passed_over(&path, &cause))
    }

    /// A failure only makes the file go sooner.
    pub fn touch(&self, label: &Label, used: SystemTime) {
        let _ = File::options().write(true).open(self.file_of(label)).and_then(|file| file.set_modified(used));
    }

    pub fn remove(&self, label: &Label) {
        let _ = fs::remove_file(self.file_of(label));
    }
}

/// Makes a folder that only its owner can enter, since a snapshot holds a prompt, and locks it.
fn claim(path: &Path) -> io::Result<File> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)?;
    #[cfg(unix)]
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    let lock = File::options().create(true).append(true).open(path.join("lock"))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(io::Error::other("another Dipper is using it")),
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}

fn identity(options: &DiskOptions, model: &Model) -> Result<Identity, String> {
    let weights = model.residence().fingerprint().map_err(|error| error.to_string())?;
    let weights = weights.ok_or("snapshots of random weights cannot be kept on disk")?;
    let precision = model.residence().plan().precision.name();
    let words = format!("{} {weights:032x} {precision} ", env!("CARGO_PKG_VERSION"));
    Ok(Sha256::new_with_prefix(words).chain_update(&options.config).finalize().into())
}

fn header(identity: &Identity, Label { prefix, kind, keys }: &Label) -> Vec<u8> {
    let (length, count) = ((prefix.length as u64).to_le_bytes(), (keys.len() as u16).to_le_bytes());
    let mut header = [&SIGNATURE[..], identity, &length, &prefix.digest, &[*kind as u8], &count].concat();
    header.extend(keys.iter().flat_map(|key| key.0));
    header
}

fn file_name(header: &[u8]) -> String {
    let digits: String = Sha256::digest(header)[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{digits}.{EXTENSION}")
}

fn checksum(header: &[u8], values: &[u8]) -> [u8; 8] {
    xxh3_64_with_seed(values, xxh3_64(header)).to_le_bytes()
}

fn take<const COUNT: usize>(reader: &mut impl Read) -> io::Result<[u8; COUNT]> {
    let mut bytes = [0; COUNT];
    reader.read_exact(&mut bytes).map(|()| bytes)
}

/// A file's owner, label, size and time of last use. Its name vouches for its header.
fn describe(path: &Path) -> io::Result<(Identity, Label, u64, SystemTime)> {
    let metadata = path.symlink_metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    let reader = &mut io::BufReader::new(File::open(path)?);
    let (signature, identity) = (take(reader)?, take(reader)?);
    let prefix = Prefix { length: u64::from_le_bytes(take(reader)?) as usize, digest: take(reader)? };
    let kind = if take(reader)? == [Kind::Entries as u8] { Kind::Entries } else { Kind::State };
    let count = usize::from(u16::from_le_bytes(take(reader)?)).clamp(1, BLOCK);
    let label = Label { prefix, kind, keys: (0..count).map(|_| take(reader).map(Key)).collect::<io::Result<_>>()? };
    if signature != *SIGNATURE || !path.ends_with(file_name(&header(&identity, &label))) {
        return Err(io::Error::other("its header is damaged"));
    }
    Ok((identity, label, metadata.len(), metadata.modified()?))
}

fn passed_over(path: &Path, cause: &io::Error) -> String {
    let cause = if cause.kind() == io::ErrorKind::UnexpectedEof { "it is cut short".into() } else { cause.to_string() };
    format!("passing over the snapshot {}: {cause}; that part of the prompt will be read again", path.display())
}
