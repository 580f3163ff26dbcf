//! Products of tens of rows with quantised weights, which are decoded in registers and lose nothing.

use dipper_ops::operations::Linear;
use dipper_ops::{Format, Result};

use crate::kernel::Argument::{Pointer, Stack, Value, Word, Write};
use crate::kernel::Kernel;
use crate::operations::epilogue_bytes;
use crate::operations::tiles::{self, Tile, WARPGROUP_TOKENS};
use crate::{Cuda, WORKSPACE_BYTES};

static TILED: [Kernel; 2] = tiles::tiled_kernels!("linear_tiled", include_str!("tiled.cu"));

/// Whether it serves a product.
pub fn applies(&Linear { input, weights, .. }: &Linear) -> bool {
    input.rows() > 8 && weights.format != Format::Bf16 && tiles::suits(weights) && 2 * input.size() <= WORKSPACE_BYTES
}

pub fn record(cuda: &mut Cuda, &Linear { input, weights, epilogue, output }: &Linear) -> Result<()> {
    let tokens = match input.rows() {
        ..=32 => 32,
        _ if !cuda.architecture.is_hopper() => 64,
        33..=WARPGROUP_TOKENS => WARPGROUP_TOKENS,
        _ => 2 * WARPGROUP_TOKENS,
    };
    // Taller tiles read the input less often, which pays once the shorter ones outnumber the multiprocessors.
    let token_tiles = input.rows().div_ceil(tokens);
    let is_tall = tokens > 32 && token_tiles * weights.rows > 64 * cuda.multiprocessors;
    let teams = if is_tall && tokens > WARPGROUP_TOKENS { 1 } else { 2 };
    let tile =
        Tile { tokens, rows: if is_tall { 128 } else { 64 }, teams, most_stages: 4 }.fitted(cuda, weights.format);
    tiles::arrange(cuda, input, cuda.workspace)?;
    let arguments = [
        ("weights", Stack(weights)),
        ("input", Pointer("const u16", cuda.workspace)),
        ("output", Write(output)),
        ("tokens", Word(input.rows())),
        ("epilogue", Value("Epilogue", 4, &epilogue_bytes(epilogue))),
    ];
    let blocks = token_tiles * weights.rows.div_ceil(tile.rows);
    let (kernel, grid, constants) = tile.prepare(cuda, &TILED, weights.format, blocks);
    cuda.launch(kernel, grid, &[&constants, &arguments])
}
