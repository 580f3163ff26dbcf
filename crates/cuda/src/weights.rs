//! Stacks of matrices on the device, and the stream that refills them while kernels run.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use bytes::Bytes;
use dipper_ops::{Error, Format, Matrix, Result, Slots, Weights};

use crate::driver::{Address, Context, Event, Pinned, Stream};

/// What the start of every matrix's codes and scales is a multiple of.
const ALIGNMENT: usize = 256;

/// Where a stack is: `Stack` in `formats.cuh`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Place {
    /// The first matrix's codes.
    pub start: Address,
    /// The bytes from one matrix to the next.
    pub stride: u64,
    /// The bytes from a matrix's codes to its scales.
    pub scales_offset: u64,
    count: u32,
    rows: u32,
    columns: u32,
    /// The rows and columns that share a scale in [`Format::Fp8Blocks`].
    block: [u16; 2],
}

/// A format's number and name in `formats.cuh`.
pub fn kind(format: Format) -> (usize, &'static str) {
    match format {
        Format::F32 => (0, "F32"),
        Format::Bf16 => (1, "Bf16"),
        Format::Mxfp4 => (2, "Mxfp4"),
        Format::Int8 => (3, "Int8"),
        Format::Int4 => (4, "Int4"),
        Format::Fp8Blocks(_) => (5, "Fp8Blocks"),
        Format::Int8Rows | Format::Int8Rotated | Format::Fp8Rows => unreachable!("their kernels take plain pointers"),
    }
}

struct Stack {
    place: Place,
    /// Only a stack that has been refilled has its uses tracked.
    refills: Option<Refills>,
}

struct Refills {
    /// The end of the last operation that read it.
    used: Arc<Point>,
    /// The number of the batch that holds the last copy into it.
    batch: u64,
}

/// A point in the kernels' stream. Later ones have higher numbers.
struct Point {
    number: u64,
    event: Event,
}

/// Copies that one event ends, with the pinned bytes that they read.
struct Batch {
    number: u64,
    end: Event,
    _held: Vec<Bytes>,
}

/// All stacks, and the host memory that they are filled from.
///
/// Each call to the driver costs the host microseconds and a place in a queue of limited depth. So the stacks of one
/// operation share an event, and so do copies with no wait between them: an expert is three copies and two events.
pub struct Stacks {
    stacks: Slots<Stack>,
    /// The refilled stacks that the operation in hand reads.
    in_use: Vec<usize>,
    /// The number of points, and that of the last one which the copies' stream has been told to wait for.
    points: u64,
    followed_point: u64,
    /// The number of batches that were closed, and that of the last one which the kernels' stream waits for.
    batches: u64,
    followed_batch: u64,
    /// What the copies since the last batch read, if there are any.
    open: Option<Vec<Bytes>>,
    /// The batches that may not have ended, oldest first.
    refilling: VecDeque<Batch>,
    /// The same for copies in the kernels' stream.
    filling: VecDeque<(Event, Vec<Bytes>)>,
    pinned: Vec<Pinned>,
    copies: Stream,
}

impl Stacks {
    pub fn new() -> Result<Self> {
        Ok(Self {
            stacks: Slots::default(),
            in_use: Vec::new(),
            points: 0,
            followed_point: 0,
            batches: 0,
            followed_batch: 0,
            open: None,
            refilling: VecDeque::new(),
            filling: VecDeque::new(),
            pinned: Vec::new(),
            copies: Stream::new()?,
        })
    }

    /// Makes room for a stack.
    pub fn reserve(&mut self, like: Weights, context: &mut Context, stream: &Stream) -> Result<Weights> {
        let Weights { format, count, rows, columns, .. } = like;
        let sizes = [count, rows, columns].map(u32::try_from);
        let [Ok(count_word), Ok(rows_word), Ok(columns_word)] = sizes else {
            return Err(Error::Unsupported(format!("{like:?} is too large for a GPU")));
        };
        let scales_offset = format.code_bytes(rows, columns).next_multiple_of(ALIGNMENT);
        let stride = scales_offset + format.scale_bytes(rows, columns).next_multiple_of(ALIGNMENT);
        let place = Place {
            start: context.allocate(count.saturating_mul(stride), stream)?,
            stride: stride as u64,
            scales_offset: scales_offset as u64,
            count: count_word,
            rows: rows_word,
            columns: columns_word,
            block: if let Format::Fp8Blocks(block) = format {
                [block.rows() as u16, block.columns() as u16]
            } else {
                [0; 2]
            },
        };
        Ok(Weights { id: self.stacks.insert(Stack { place, refills: None }), ..like })
    }

    /// Frees a stack once the kernels and the copies so far are done.
    pub fn remove(&mut self, weights: Weights, context: &mut Context, stream: &Stream) {
        let stack = self.stacks.remove(weights.id);
        // A device that has failed says so at the next call that can.
        let _ = stack.refills.map(|refills| self.follow_batch(refills.batch, stream));
        context.free(stack.place.start, stream);
    }

    /// Copies matrices into a new stack, in the order of the kernels' `stream`.
    pub fn fill(&mut self, weights: Weights, matrices: &[Matrix], stream: &Stream) -> Result<()> {
        let mut held = Vec::new();
        copy(self.stacks[weights.id].place, matrices, &self.pinned, stream, &mut held)?;
        if !held.is_empty() {
            self.filling.push_back((Event::after(stream, false)?, held));
        }
        Ok(())
    }

    /// Copies matrices over a stack as soon as the last operation that reads it is done, while later ones run.
    pub fn refill(&mut self, weights: Weights, matrices: &[Matrix], stream: &Stream) -> Result<()> {
        let used = match &self.stacks[weights.id].refills {
            Some(refills) => refills.used.clone(),
            None => self.point(stream)?,
        };
        if used.number > self.followed_point {
            // Whoever needs the earlier copies must not share this wait.
            self.release_copied()?;
            self.copies.follow(&used.event)?;
            self.followed_point = used.number;
        }
        let stack = &mut self.stacks[weights.id];
        stack.refills = Some(Refills { used, batch: self.batches + 1 });
        copy(stack.place, matrices, &self.pinned, &self.copies, self.open.get_or_insert_default())
    }

    fn point(&mut self, stream: &Stream) -> Result<Arc<Point>> {
        self.points += 1;
        Ok(Arc::new(Point { number: self.points, event: Event::after(stream, false)? }))
    }

    fn close_batch(&mut self) -> Result<()> {
        if let Some(held) = &mut self.open {
            let end = Event::after(&self.copies, false)?;
            self.batches += 1;
            self.refilling.push_back(Batch { number: self.batches, end, _held: std::mem::take(held) });
            self.open = None;
        }
        Ok(())
    }

    /// Holds later work in the kernels' `stream` back until a batch has ended.
    fn follow_batch(&mut self, number: u64, stream: &Stream) -> Result<()> {
        if number > self.batches {
            self.close_batch()?;
        }
        if number > self.followed_batch {
            let place = self.refilling.binary_search_by_key(&number, |batch| batch.number);
            place.map_or(Ok(()), |place| stream.follow(&self.refilling[place].end))?;
            self.followed_batch = number;
        }
        Ok(())
    }

    /// Where a stack is, for the next kernel in `stream`, which will wait for its copy.
    pub fn acquire(&mut self, weights: Weights, stream: &Stream) -> Result<Place> {
        if let Some(refills) = &self.stacks[weights.id].refills {
            self.follow_batch(refills.batch, stream)?;
            self.in_use.push(weights.id);
        }
        Ok(self.stacks[weights.id].place)
    }

    pub fn is_refilled(&self, weights: Weights) -> bool {
        self.stacks[weights.id].refills.is_some()
    }

    /// Ends an operation: the stacks that it acquired may be refilled once `stream` has come this far.
    pub fn note_use(&mut self, stream: &Stream) -> Result<()> {
        if !self.in_use.is_empty() {
            let point = self.point(stream)?;
            for id in self.in_use.drain(..) {
                self.stacks[id].refills.iter_mut().for_each(|refills| refills.used = point.clone());
            }
        }
        Ok(())
    }

    /// Lets go of the host's bytes that have been copied, so that their buffers can be read into again.
    pub fn release_copied(&mut self) -> Result<()> {
        while self.filling.front().map_or(Ok(false), |(end, _)| end.has_happened())? {
            self.filling.pop_front();
        }
        self.close_batch()?;
        while self.refilling.front().map_or(Ok(false), |batch| batch.end.has_happened())? {
            self.refilling.pop_front();
        }
        Ok(())
    }

    /// Waits for every copy.
    pub fn finish_copies(&mut self) -> Result<()> {
        self.filling.back().map_or(Ok(()), |(end, _)| end.wait())?;
        self.copies.synchronise()?;
        self.filling.clear();
        self.refilling.clear();
        self.batches += u64::from(self.open.take().is_some());
        Ok(())
    }

    pub fn pin(&mut self, memory: &Bytes) -> bool {
        find(&self.pinned, memory.as_ptr_range()).is_some()
            || Pinned::new(memory).map(|pinned| self.pinned.push(pinned)).is_some()
    }

    /// No copy may be reading it.
    pub fn unpin(&mut self, memory: &Bytes) {
        self.pinned.retain(|pinned| pinned.0.as_ptr_range() != memory.as_ptr_range());
    }
}

/// The pinned bytes at some addresses.
fn find(pinned: &[Pinned], range: Range<*const u8>) -> Option<&[u8]> {
    pinned.iter().find_map(|Pinned(memory)| {
        let start = range.start.addr().checked_sub(memory.as_ptr().addr())?;
        memory.get(start..start + range.end.addr().checked_sub(range.start.addr())?)
    })
}

/// Starts the copies of a stack's matrices. What they read after this returns joins `held`.
fn copy(place: Place, matrices: &[Matrix], pinned: &[Pinned], stream: &Stream, held: &mut Vec<Bytes>) -> Result<()> {
    for (matrix, start) in matrices.iter().zip((place.start..).step_by(place.stride as usize)) {
        let (codes, scales) = (matrix.codes(), matrix.scales());
        held.extend([codes, scales].into_iter().filter(|bytes| find(pinned, bytes.as_ptr_range()).is_some()).cloned());
        let lie_alike = codes.as_ptr_range().end == scales.as_ptr() && codes.len() as u64 == place.scales_offset;
        let parts = match find(pinned, codes.as_ptr()..scales.as_ptr_range().end).filter(|_| lie_alike) {
            Some(both) => [both, &[]],
            None => [&codes[..], scales],
        };
        for (bytes, target) in parts.into_iter().zip([start, start + place.scales_offset]) {
            if !bytes.is_empty() {
                // SAFETY: the caller holds pinned bytes until they are copied. If the device fails, it reads no more.
                unsafe { stream.upload(target, bytes) }?;
            }
        }
    }
    Ok(())
}
