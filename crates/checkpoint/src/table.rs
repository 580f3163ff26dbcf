//! Every tensor's name and place, without an allocation for each: Kimi K3 has 497,220.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;

use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};

use crate::{Dtype, Extent, TensorInfo};

/// What many tensors have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Layout {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub length: u64,
}

/// The 32-bit fields suffice because the names come from one index or one header, both of limited size.
struct Row {
    name: Range<u32>,
    shard: u32,
    /// A position in `layouts`, or `UNPLACED`.
    layout: u32,
    offset: u64,
}

const UNPLACED: u32 = u32::MAX;

impl Row {
    fn name<'a>(&self, names: &'a str) -> &'a str {
        &names[self.name.start as usize..self.name.end as usize]
    }
}

/// A tensor is first declared to be in a shard, then placed when that shard's header is read.
#[derive(Default)]
pub(crate) struct Table {
    /// All names, end to end.
    names: String,
    rows: Vec<Row>,
    by_name: HashTable<u32>,
    hasher: DefaultHashBuilder,
    layouts: Vec<Layout>,
    by_layout: BTreeMap<Layout, u32>,
}

impl Table {
    /// Adds a name, and returns whether it was new.
    pub fn declare(&mut self, name: &str, shard: usize) -> bool {
        let name_of = |&row: &u32| self.rows[row as usize].name(&self.names);
        let hash = self.hasher.hash_one(name);
        let entry = self.by_name.entry(hash, |row| name_of(row) == name, |row| self.hasher.hash_one(name_of(row)));
        let Entry::Vacant(entry) = entry else { return false };
        entry.insert(self.rows.len() as u32);
        let start = self.names.len() as u32;
        self.names.push_str(name);
        let name = start..self.names.len() as u32;
        self.rows.push(Row { name, shard: shard as u32, layout: UNPLACED, offset: 0 });
        true
    }

    /// Records where `shard` holds a tensor; returns false if it did so before. A tensor that was not declared to be
    /// in this shard is passed over: the index decides.
    pub fn place(&mut self, name: &str, shard: usize, layout: Layout, offset: u64) -> bool {
        let Some(row) = self.find(name).map(|row| &mut self.rows[row]).filter(|row| row.shard as usize == shard) else {
            return true;
        };
        let first = row.layout == UNPLACED;
        row.offset = offset;
        row.layout = *self.by_layout.entry(layout).or_insert_with_key(|layout| {
            self.layouts.push(layout.clone());
            self.layouts.len() as u32 - 1
        });
        first
    }

    /// The name and shard of a tensor that was declared but never placed.
    pub fn first_unplaced(&self) -> Option<(&str, usize)> {
        self.rows.iter().find(|row| row.layout == UNPLACED).map(|row| (row.name(&self.names), row.shard as usize))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn get(&self, name: &str) -> Option<TensorInfo> {
        let row = &self.rows[self.find(name)?];
        let Layout { dtype, shape, length } = self.layouts.get(row.layout as usize)?.clone();
        Some(TensorInfo { dtype, shape, extent: Extent { shard: row.shard as usize, offset: row.offset, length } })
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.rows.iter().map(|row| row.name(&self.names))
    }

    fn find(&self, name: &str) -> Option<usize> {
        let same_name = |&row: &u32| self.rows[row as usize].name(&self.names) == name;
        self.by_name.find(self.hasher.hash_one(name), same_name).map(|&row| row as usize)
    }
}
