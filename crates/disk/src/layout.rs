//! Where pieces of files land in a slot.

use std::ops::Range;

use crate::{ALIGNMENT, FileId};

/// Bytes of a file, such as one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The file.
    pub file: FileId,
    /// The first byte.
    pub offset: u64,
    /// The number of bytes, which may be 0.
    pub length: usize,
}

/// Neighbouring pieces that are read as one.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    pub file: FileId,
    /// Rounded down to the alignment.
    pub start: u64,
    /// The end of the last piece. The read goes on to the next aligned offset, if the file does.
    pub end: u64,
    /// Where `start` lands in the slot.
    pub position: usize,
}

impl Run {
    /// Absurd sizes saturate here, and are refused when they are submitted.
    fn end_in_slot(&self) -> usize {
        self.position.saturating_add(round_up((self.end - self.start) as usize))
    }
}

/// The aligned reads that fetch some pieces, and the place of each piece in the slot.
///
/// A piece's position in the slot equals its offset in the file modulo 4,096, so it is as aligned as it is there.
#[derive(Clone, Debug)]
pub struct Layout {
    pub(crate) runs: Vec<Run>,
    ranges: Vec<Range<usize>>,
}

impl Layout {
    /// Sorts the pieces, rounds them outwards to 4,096, and merges those that then touch or overlap.
    pub fn new(pieces: &[Piece]) -> Self {
        let mut sorted: Vec<_> = pieces.iter().enumerate().filter(|(_, piece)| piece.length > 0).collect();
        sorted.sort_by_key(|(_, piece)| (piece.file, piece.offset));
        let mut layout = Self { runs: Vec::new(), ranges: vec![0..0; pieces.len()] };
        for (index, &Piece { file, offset, length }) in sorted {
            let page = offset / ALIGNMENT as u64;
            if !layout.runs.last().is_some_and(|run| run.file == file && page <= run.end.div_ceil(ALIGNMENT as u64)) {
                layout.runs.push(Run { file, start: page * ALIGNMENT as u64, end: offset, position: layout.bytes() });
            }
            let run = layout.runs.last_mut().expect("a run was found or added");
            run.end = run.end.max(offset.saturating_add(length as u64));
            let position = run.position.saturating_add((offset - run.start) as usize);
            layout.ranges[index] = position..position.saturating_add(length);
        }
        layout
    }

    /// The room needed in a slot, a multiple of 4,096.
    pub fn bytes(&self) -> usize {
        self.runs.last().map_or(0, Run::end_in_slot)
    }

    /// Where the piece that had this index in [`Layout::new`] lands in the slot.
    pub fn range(&self, index: usize) -> Range<usize> {
        self.ranges[index].clone()
    }

    /// An upper bound on [`Layout::bytes`] for any `pieces` pieces whose lengths add up to `total_length`.
    pub fn most_bytes(total_length: usize, pieces: usize) -> usize {
        // Each piece gains less than a page at either end, and the result is a whole number of pages.
        total_length.saturating_add(pieces.saturating_mul(2 * (ALIGNMENT - 1))) / ALIGNMENT * ALIGNMENT
    }
}

fn round_up(bytes: usize) -> usize {
    bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT)
}
