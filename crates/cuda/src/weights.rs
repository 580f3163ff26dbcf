//! Stacks of matrices on the device, and the stream that refills them while kernels run.

use std::collections::VecDeque;

use bytemuck::{Pod, Zeroable};
use bytes::Bytes;
use dipper_ops::{Error, Matrix, Result, Slots, Weights};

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
    padding: u32,
}

struct Stack {
    place: Place,
    /// Only a stack that has been refilled has its uses tracked.
    refills: Option<Refills>,
}

struct Refills {
    /// The end of the last operation that read it.
    used: Event,
    /// The end of the last copy into it, and whether the kernels' stream has yet to be told to wait for that.
    copied: Event,
    is_news: bool,
}

/// All stacks, and the host memory that they are filled from.
pub struct Stacks {
    stacks: Slots<Stack>,
    /// The refilled stacks that the operation in hand reads.
    in_use: Vec<usize>,
    /// Pinned bytes that a copy may still be reading, oldest first.
    held: VecDeque<(Event, Vec<Bytes>)>,
    pinned: Vec<Pinned>,
    copies: Stream,
}

impl Stacks {
    pub fn new() -> Result<Self> {
        let copies = Stream::new()?;
        Ok(Self { stacks: Slots::default(), in_use: Vec::new(), held: VecDeque::new(), pinned: Vec::new(), copies })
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
            padding: 0,
        };
        Ok(Weights { id: self.stacks.insert(Stack { place, refills: None }), ..like })
    }

    /// Frees a stack once the kernels and the copies so far are done.
    pub fn remove(&mut self, weights: Weights, context: &mut Context, stream: &Stream) {
        let stack = self.stacks.remove(weights.id);
        // A device that has failed says so at the next call that can.
        let _ = stack.refills.map(|refills| stream.follow(&refills.copied));
        context.free(stack.place.start, stream);
    }

    /// Copies matrices into a new stack, in the order of the kernels' `stream`.
    pub fn fill(&mut self, weights: Weights, matrices: &[Matrix], stream: &Stream) -> Result<()> {
        let held = copy(self.stacks[weights.id].place, matrices, &self.pinned, stream)?;
        self.held.extend(held);
        Ok(())
    }

    /// Copies matrices over a stack as soon as the last operation that reads it is done, while later ones run.
    pub fn refill(&mut self, weights: Weights, matrices: &[Matrix], stream: &Stream) -> Result<()> {
        let Stack { place, refills } = &mut self.stacks[weights.id];
        let refills = match refills {
            Some(refills) => refills,
            None => refills.insert(Refills {
                used: Event::after(stream, false)?,
                copied: Event::after(stream, false)?,
                is_news: true,
            }),
        };
        self.copies.follow(&refills.used)?;
        self.held.extend(copy(*place, matrices, &self.pinned, &self.copies)?);
        refills.is_news = true;
        refills.copied.move_to(&self.copies)?;
        self.release_copied()
    }

    /// Where a stack is, for the next kernel in `stream`, which will wait for its copy.
    pub fn acquire(&mut self, weights: Weights, stream: &Stream) -> Result<Place> {
        let stack = &mut self.stacks[weights.id];
        if let Some(refills) = &mut stack.refills {
            if std::mem::take(&mut refills.is_news) {
                stream.follow(&refills.copied)?;
            }
            self.in_use.push(weights.id);
        }
        Ok(stack.place)
    }

    pub fn is_refilled(&self, weights: Weights) -> bool {
        self.stacks[weights.id].refills.is_some()
    }

    /// Ends an operation: the stacks that it acquired may be refilled once `stream` has come this far.
    pub fn note_use(&mut self, stream: &Stream) -> Result<()> {
        self.in_use.sort_unstable();
        self.in_use.dedup();
        let mut used = self.in_use.drain(..).filter_map(|id| self.stacks[id].refills.as_ref());
        used.try_for_each(|refills| refills.used.move_to(stream))
    }

    /// Lets go of the host's bytes that have been copied, so that their buffers can be read into again.
    pub fn release_copied(&mut self) -> Result<()> {
        while self.held.front().map_or(Ok(false), |(copied, _)| copied.has_happened())? {
            self.held.pop_front();
        }
        Ok(())
    }

    /// Waits for every copy.
    pub fn finish_copies(&mut self) -> Result<()> {
        self.held.drain(..).try_for_each(|(copied, _bytes)| copied.wait())?;
        self.copies.synchronise()
    }

    pub fn pin(&mut self, memory: &Bytes) -> bool {
        is_within(&self.pinned, memory) || Pinned::new(memory).map(|pinned| self.pinned.push(pinned)).is_some()
    }

    /// No copy may be reading it.
    pub fn unpin(&mut self, memory: &Bytes) {
        self.pinned.retain(|pinned| pinned.0.as_ptr_range() != memory.as_ptr_range());
    }
}

fn is_within(pinned: &[Pinned], bytes: &[u8]) -> bool {
    let range = bytes.as_ptr_range();
    pinned
        .iter()
        .map(|memory| memory.0.as_ptr_range())
        .any(|outer| outer.start <= range.start && range.end <= outer.end)
}

/// Starts the copies of a stack's matrices, and returns what must be kept until they end.
fn copy(place: Place, matrices: &[Matrix], pinned: &[Pinned], stream: &Stream) -> Result<Option<(Event, Vec<Bytes>)>> {
    let mut held = Vec::new();
    for (matrix, start) in matrices.iter().zip((place.start..).step_by(place.stride as usize)) {
        for (bytes, target) in [(matrix.codes(), start), (matrix.scales(), start + place.scales_offset)] {
            if !bytes.is_empty() {
                held.extend(is_within(pinned, bytes).then(|| bytes.clone()));
                // SAFETY: pinned bytes are held until the event below. If the device fails first, it reads no more.
                unsafe { stream.upload(target, bytes) }?;
            }
        }
    }
    (!held.is_empty()).then(|| Ok((Event::after(stream, false)?, held))).transpose()
}
