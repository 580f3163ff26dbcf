//! Looks tokens up in an embedding table.

use std::sync::Arc;

use dipper_ops::Result;
use dipper_ops::operations::Embed;

use crate::Gpu;
use crate::kernel::Argument::{Number, ReadWords, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::weights::DECODING;

static KERNEL: Kernel = Kernel { entry: "embed", sources: &[DECODING, include_str!("embed.wgsl")] };

pub fn record(gpu: &mut Gpu, embed: &Embed) -> Result<()> {
    for batch in gpu.batches(embed.output.rows(), usize::MAX, &[embed.output]) {
        let arguments = [
            ("ids", ReadWords(batch.of(embed.ids.view(embed.ids.size(), 1)))),
            ("output", Write(batch.of(embed.output))),
            ("tokens", Word(batch.rows.len())),
            ("scale", Number(embed.scale)),
        ];
        let grid = Grid::covering(batch.rows.len() * embed.table.columns.div_ceil(4));
        for piece in &Arc::clone(&gpu.stacks[embed.table.id]).pieces {
            gpu.launch(&KERNEL, grid, &[&arguments, &piece.arguments(embed.table)])?;
        }
    }
    Ok(())
}
