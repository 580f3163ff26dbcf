//! Looks tokens up in an embedding table.

use dipper_ops::Result;
use dipper_ops::operations::Embed;

use crate::Cuda;
use crate::kernel::Argument::{Constant, Number, Stack, Words, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

/// The columns that a thread takes.
const COLUMNS: usize = 4;

static EMBED: Kernel = Kernel { entry: "embed", sources: &[include_str!("embed.cu")] };

pub fn record(cuda: &mut Cuda, &Embed { ids, table, scale, output }: &Embed) -> Result<()> {
    let arguments =
        [("table", Stack(table)), ("ids", Words(Some(ids))), ("output", Write(output)), ("scale", Number(scale))];
    let blocks = [ids.size(), table.columns.div_ceil(COLUMNS * Grid::THREADS), 1];
    cuda.launch(
        &EMBED,
        Grid { blocks, ..Grid::new(1, Grid::THREADS) },
        &[&[("COLUMNS", Constant(COLUMNS))], &arguments],
    )
}
