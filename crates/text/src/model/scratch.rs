//! The activations of a step. The buffers are made once for each device and used by every layer.

use dipper_ops::{Backend, Tensor};
use dipper_stream::plan::Activations;

use crate::{Architecture, Result};

/// The rows whose logits are computed and read at once.
pub(super) const LOGIT_ROWS: usize = 16;
/// The rows whose selected entries there is room to gather at once.
const GATHERED_ROWS: usize = 16;

/// The widths of the buffers.
#[derive(Debug)]
pub(crate) struct ScratchShape {
    hidden: usize,
    saved_sums: usize,
    angles: usize,
    pub chosen: usize,
    /// Of sparse attention: the positions that a row selects, and the values of their entries.
    selected: usize,
    gathered: usize,
    vocabulary: usize,
    /// Widest first. Each is as wide as any part's tensor of the same rank, which makes their sum as small as it can be.
    work: Vec<usize>,
}

impl ScratchShape {
    pub fn of(architecture: &Architecture) -> Self {
        let mut work: Vec<usize> = Vec::new();
        for mut widths in
            architecture.layers.iter().flat_map(|layer| [layer.attention.work(), layer.feed_forward.work()])
        {
            widths.sort_unstable_by_key(|width| std::cmp::Reverse(*width));
            work.resize(work.len().max(widths.len()), 0);
            work.iter_mut().zip(widths).for_each(|(widest, width)| *widest = width.max(*widest));
        }
        let routers = architecture.layers.iter().filter_map(|layer| layer.feed_forward.router());
        let sparse = || architecture.layers.iter().filter_map(|layer| layer.attention.selected_entries());
        Self {
            hidden: architecture.hidden,
            saved_sums: architecture.saved_after(architecture.layers.len()),
            angles: architecture.rotary.as_ref().map_or(0, |rotary| rotary.head_width()),
            chosen: routers.map(|router| router.chosen).max().unwrap_or(0),
            selected: sparse().map(|[positions, _]| positions).max().unwrap_or(0),
            gathered: sparse().map(|[positions, width]| positions * width).max().unwrap_or(0),
            vocabulary: architecture.vocabulary,
            work,
        }
    }

    /// The widths of [`Scratch`]'s named buffers, in the order of its fields.
    fn named(&self) -> [usize; 10] {
        let Self { hidden, chosen, .. } = *self;
        [1, self.angles, hidden, self.saved_sums * hidden, hidden, hidden, hidden, 2 * chosen, chosen, self.selected]
    }

    /// The size of [`Scratch::sparse`]. It holds at least one row's scores, and is not tied to the length of a chunk.
    fn sparse(&self, rows: usize, context: usize) -> usize {
        if self.gathered == 0 { 0 } else { context + rows.min(GATHERED_ROWS) * self.gathered }
    }

    pub fn activations(&self) -> Activations {
        let bytes = |values: usize| (values * size_of::<f32>()) as u64;
        let widths = self.named().into_iter().chain(self.work.iter().copied());
        Activations {
            row: widths.clone().map(bytes).sum(),
            widest_row: widths.map(bytes).max().unwrap_or(1),
            position: bytes(self.sparse(0, 1)),
            // The logits exist on the device and on the host.
            fixed: 2 * bytes(LOGIT_ROWS * self.vocabulary) + bytes(self.sparse(GATHERED_ROWS, 0)),
            chosen_experts: self.chosen,
        }
    }
}

/// One device's buffers, for up to `capacity` rows. A step views each as `[T, width]`.
#[derive(Debug)]
pub(crate) struct Scratch {
    pub capacity: usize,
    pub ids: Tensor,
    pub angles: Tensor,
    /// The running sum, and those saved by attention residuals, block after block.
    pub running: Tensor,
    pub saved: Tensor,
    /// A block's input before and after its norm, and its result.
    pub mixed: Tensor,
    pub normalised: Tensor,
    pub result: Tensor,
    /// This layer's choices, then room for a guess at the next one's.
    pub choices: Tensor,
    pub routing_weights: Tensor,
    /// The positions that the latest indexer chose for each row.
    pub selected: Tensor,
    /// Room for the indexer's scores of some rows, and later for the entries that some rows attend to.
    pub sparse: Tensor,
    pub logits: Tensor,
    work: Vec<Tensor>,
}

impl Scratch {
    pub fn new(shape: &ScratchShape, capacity: usize, context: usize, backend: &mut dyn Backend) -> Result<Self> {
        let logits = backend.allocate(capacity.min(LOGIT_ROWS), shape.vocabulary)?;
        let sparse = backend.allocate(1, shape.sparse(capacity, context).max(1))?;
        let mut allocate = |width: usize| backend.allocate(capacity, width.max(1));
        let [ids, angles, running, saved, mixed, normalised, result, choices, routing_weights, selected] =
            shape.named().map(&mut allocate);
        Ok(Self {
            capacity,
            ids: ids?,
            angles: angles?,
            running: running?,
            saved: saved?,
            mixed: mixed?,
            normalised: normalised?,
            result: result?,
            choices: choices?,
            routing_weights: routing_weights?,
            selected: selected?,
            sparse,
            logits,
            work: shape.work.iter().map(|width| allocate(*width)).collect::<dipper_ops::Result<_>>()?,
        })
    }

    pub fn free(self, backend: &mut dyn Backend) {
        let Self {
            capacity: _,
            ids,
            angles,
            running,
            saved,
            mixed,
            normalised,
            result,
            choices,
            routing_weights,
            selected,
            sparse,
            logits,
            work,
        } = self;
        let named = [ids, angles, running, saved, mixed, normalised, result, choices, routing_weights, selected];
        named.into_iter().chain([sparse, logits]).chain(work).for_each(|tensor| backend.free(tensor));
    }

    /// Tensors `[rows, width]` in distinct buffers.
    pub fn work<const COUNT: usize>(&self, rows: usize, widths: [usize; COUNT]) -> [Tensor; COUNT] {
        std::array::from_fn(|index| {
            let rank = (0..COUNT).filter(|other| (widths[*other], index) > (widths[index], *other)).count();
            self.work[rank].view(rows, widths[index])
        })
    }
}
