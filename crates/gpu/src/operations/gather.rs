//! Copies selected rows.

use dipper_ops::Result;
use dipper_ops::operations::Gather;

use crate::Gpu;
use crate::kernel::Argument::{Read, ReadWords, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static KERNEL: Kernel = Kernel { entry: "gather", sources: &[include_str!("gather.wgsl")] };

/// A source that is larger than a binding takes a launch for each span.
pub fn record(gpu: &mut Gpu, &Gather { source, positions, output }: &Gather) -> Result<()> {
    let ([rows, chosen], span) = (positions.shape(), gpu.bindable_rows(source.width()).max(1));
    for batch in gpu.batches(chosen, usize::MAX, &[output]) {
        for first in (0..source.rows()).step_by(span) {
            let end = source.rows().min(first + span);
            let arguments = [
                ("source", Read(source.slice(first..end))),
                ("positions", ReadWords(positions)),
                ("output", Write(batch.of(output))),
                ("rows", Word(rows)),
                ("chosen", Word(chosen)),
                ("width", Word(source.width())),
                ("first_choice", Word(batch.rows.start)),
                ("first", Word(first)),
                ("end", Word(end)),
                ("last", Word(source.rows() - 1)),
            ];
            gpu.launch(&KERNEL, Grid::new(batch.rows.len() * rows, 64), &[&arguments])?;
        }
    }
    Ok(())
}
