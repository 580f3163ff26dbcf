//! Products of tens of rows with quantised weights, which are decoded in registers and lose nothing.

use dipper_ops::Result;
use dipper_ops::operations::Linear;

use crate::kernel::Argument::{Pointer, Stack, Value, Word, Write};
use crate::kernel::Kernel;
use crate::operations::epilogue_bytes;
use crate::operations::tiles::{self, Tile, WARPGROUP_TOKENS};
use crate::{Cuda, WORKSPACE_BYTES};

static TILED: [Kernel; 2] = tiles::tiled_kernels!("linear_tiled", include_str!("tiled.cu"));

/// Whether it serves a product.
pub fn applies(&Linear { input, weights, .. }: &Linear) -> bool {
    input.rows() > 8 && weights.format.is_grouped() && tiles::suits(weights) && 2 * input.size() <= WORKSPACE_BYTES
}

pub fn record(cuda: &mut Cuda, &Linear { input, weights, epilogue, output }: &Linear) -> Result<()> {
    let tokens = match input.rows() {
        ..=32 => 32,
        _ if cuda.architecture.is_hopper() => WARPGROUP_TOKENS,
        _ => 64,
    };
    let tile = Tile::new(
        cuda,
        weights.format,
        crate::operations::tiles::tuned(1, tokens),
        crate::operations::tiles::tuned(2, 4),
    );
    tiles::arrange(cuda, input, cuda.workspace)?;
    let arguments = [
        ("weights", Stack(weights)),
        ("input", Pointer("const u16", cuda.workspace)),
        ("output", Write(output)),
        ("tokens", Word(input.rows())),
        ("epilogue", Value("Epilogue", 4, &epilogue_bytes(epilogue))),
    ];
    let blocks = input.rows().div_ceil(tile.tokens) * weights.rows.div_ceil(16 * tile.warps);
    tile.launch(cuda, &TILED, blocks, &arguments)
}
