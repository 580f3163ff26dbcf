//! Keeps pieces in RAM and on disk, each within its bound. Those that were used longest ago go first.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dipper_stream::Reporter;
use dipper_text::StateSize;

use super::folder::Folder;
use super::label::{BLOCK, Key, Kind, Label, Prefix};

/// What a piece takes besides its values and its keys: its place in the index, or its file's header.
const PIECE_OVERHEAD: usize = 256;

/// Memory that is set aside for one copy of the recurrent state, for as long as this lives.
pub struct Loan(#[allow(dead_code, reason = "the shelf counts the references")] Rc<()>);

/// How likely a piece is to be asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Worth {
    /// It takes the place of older ones.
    #[default]
    Likely,
    /// Until it has been used, it is the first to go, and is not written to disk.
    Spare,
}

struct Piece {
    values: Option<Vec<f32>>,
    is_on_disk: bool,
    used: SystemTime,
}

pub struct Shelf {
    pub size: StateSize,
    pub most_bytes: u64,
    pieces: BTreeMap<Label, Piece>,
    /// What the pieces take in RAM and on disk.
    held: [u64; 2],
    loans: Rc<()>,
    pub folder: Option<Folder>,
    /// The time of the work in hand. Nothing that has been used since is lost to make room.
    now: SystemTime,
    reporter: Arc<dyn Reporter>,
    has_failed_to_write: bool,
}

const MEMORY: usize = 0;
const DISK: usize = 1;

/// The number of values in a piece of so many keys.
pub fn value_count(size: StateSize, kind: Kind, keys: usize) -> usize {
    if kind == Kind::State { size.fixed } else { size.position * keys }
}

impl Shelf {
    pub fn new(size: StateSize, most_bytes: u64, reporter: Arc<dyn Reporter>) -> Self {
        let (pieces, held, loans, folder) = Default::default();
        Self {
            size,
            most_bytes,
            pieces,
            held,
            loans,
            folder,
            now: SystemTime::now(),
            reporter,
            has_failed_to_write: false,
        }
    }

    /// Takes on a folder and the pieces that are in it.
    pub fn attach(&mut self, folder: Folder, found: Vec<(Label, SystemTime)>) {
        for (label, used) in found {
            self.held[DISK] += self.bytes_of(&label);
            self.pieces.insert(label, Piece { values: None, is_on_disk: true, used: used.min(self.now) });
        }
        self.folder = Some(folder);
        self.tick();
        self.make_room_on_disk(0);
    }

    pub fn bytes(&self, kind: Kind, keys: usize) -> u64 {
        (value_count(self.size, kind, keys) * size_of::<f32>() + keys * size_of::<Key>() + PIECE_OVERHEAD) as u64
    }

    fn bytes_of(&self, label: &Label) -> u64 {
        self.bytes(label.kind, label.keys.len())
    }

    pub fn lent_bytes(&self) -> u64 {
        (Rc::strong_count(&self.loans) - 1) as u64 * self.bytes(Kind::State, BLOCK)
    }

    pub fn memory_bytes(&self) -> u64 {
        self.held[MEMORY] + self.lent_bytes()
    }

    pub fn disk_bytes(&self) -> u64 {
        self.held[DISK] + self.folder.as_ref().map_or(0, Folder::foreign_bytes)
    }

    pub fn labels(&self, prefix: Prefix, kind: Kind) -> impl Iterator<Item = &Label> {
        self.pieces.range(prefix.labels(kind)).map(|(label, _)| label)
    }

    pub fn has(&self, label: &Label) -> bool {
        self.pieces.contains_key(label)
    }

    /// Begins a piece of work.
    pub fn tick(&mut self) {
        self.now = SystemTime::now().max(self.now + Duration::from_micros(1));
    }

    /// Marks a piece as used now, and sees that it is on disk.
    pub fn touch(&mut self, label: &Label) {
        let Some(piece) = self.pieces.get_mut(label) else { return };
        piece.used = self.now;
        match &self.folder {
            Some(folder) if piece.is_on_disk => folder.touch(label, self.now),
            Some(_) => self.write(label),
            None => {}
        }
    }

    fn write(&mut self, label: &Label) {
        let bytes = self.bytes_of(label);
        if self.make_room_on_disk(bytes)
            && let Some((folder, piece)) = self.folder.as_ref().zip(self.pieces.get_mut(label))
            && let Some(values) = &piece.values
        {
            let written = folder.write(label, values, self.now);
            piece.is_on_disk = written.is_ok();
            self.held[DISK] += if piece.is_on_disk { bytes } else { 0 };
            if let (false, Err(message)) = (std::mem::replace(&mut self.has_failed_to_write, written.is_err()), written)
            {
                self.reporter.warn(&format!("{message}; snapshots stay in memory until it can be written"));
            }
        }
    }

    /// Adds a piece for which room has been made.
    pub fn insert(&mut self, label: Label, values: Vec<f32>, worth: Worth) {
        if !self.has(&label) {
            self.held[MEMORY] += self.bytes_of(&label);
            self.pieces
                .insert(label.clone(), Piece { values: Some(values), is_on_disk: false, used: SystemTime::UNIX_EPOCH });
        }
        if worth == Worth::Likely {
            self.touch(&label);
        }
    }

    /// A piece's values, from disk if need be. A file that cannot be trusted is removed, with a note.
    pub fn values(&mut self, label: &Label) -> Option<&[f32]> {
        if self.pieces.get(label)?.values.is_none() {
            let bytes = self.bytes_of(label);
            let has_room = self.make_room(bytes);
            match self
                .folder
                .as_ref()
                .filter(|_| has_room)?
                .read(label, value_count(self.size, label.kind, label.keys.len()))
            {
                Ok(values) => {
                    self.pieces.get_mut(label)?.values = Some(values);
                    self.held[MEMORY] += bytes;
                }
                Err(message) => {
                    self.reporter.warn(&message);
                    self.remove(label);
                }
            }
        }
        self.pieces.get(label)?.values.as_deref()
    }

    pub fn remove(&mut self, label: &Label) {
        [MEMORY, DISK].into_iter().for_each(|tier| self.evict(label, tier));
    }

    /// Drops all that RAM holds.
    pub fn empty_memory(&mut self) {
        self.pieces.retain(|_, piece| {
            piece.values = None;
            piece.is_on_disk
        });
        self.held[MEMORY] = 0;
    }

    pub fn lend(&mut self, worth: Worth) -> Option<Loan> {
        let bytes = self.bytes(Kind::State, BLOCK);
        let has_room =
            self.memory_bytes() + bytes <= self.most_bytes || (worth == Worth::Likely && self.make_room(bytes));
        has_room.then(|| Loan(self.loans.clone()))
    }

    /// Frees RAM for `bytes`, if that can be done.
    pub fn make_room(&mut self, bytes: u64) -> bool {
        let (excess, now) = ((self.memory_bytes() + bytes).saturating_sub(self.most_bytes), self.now);
        self.free(MEMORY, excess, |piece| piece.values.is_some() && (piece.used < now || piece.is_on_disk))
    }

    fn make_room_on_disk(&mut self, bytes: u64) -> bool {
        let Some(folder) = &mut self.folder else { return false };
        let (own, now) = (self.held[DISK] + bytes, self.now);
        folder.limit_foreign(folder.most_bytes.saturating_sub(own));
        let excess = own.saturating_sub(folder.most_bytes);
        self.free(DISK, excess, |piece| piece.is_on_disk && piece.used < now)
    }

    /// Evicts `bytes` from a tier, or nothing if there are not so many. Whatever uses a piece uses all blocks before
    /// it, so in this order a piece goes before those that it rests on.
    fn free(&mut self, tier: usize, bytes: u64, may_go: impl Fn(&Piece) -> bool) -> bool {
        if bytes == 0 {
            return true;
        }
        let mut candidates: Vec<_> = self.pieces.iter().filter(|(_, piece)| may_go(piece)).collect();
        candidates.sort_by_key(|(label, piece)| (piece.used, Reverse((label.prefix.length, label.kind))));
        let (mut victims, mut freed) = (Vec::new(), 0);
        for (label, _) in candidates {
            victims.push(label.clone());
            freed += self.bytes_of(label);
            if freed >= bytes {
                break;
            }
        }
        victims.iter().filter(|_| freed >= bytes).for_each(|label| self.evict(label, tier));
        freed >= bytes
    }

    fn evict(&mut self, label: &Label, tier: usize) {
        let bytes = self.bytes_of(label);
        let Some(piece) = self.pieces.get_mut(label) else { return };
        if tier == MEMORY && piece.values.take().is_some() {
            self.held[MEMORY] -= bytes;
        } else if tier == DISK && std::mem::take(&mut piece.is_on_disk) {
            self.held[DISK] -= bytes;
            self.folder.iter().for_each(|folder| folder.remove(label));
        }
        if piece.values.is_none() && !piece.is_on_disk {
            self.pieces.remove(label);
        }
    }
}
