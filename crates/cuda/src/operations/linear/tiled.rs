//! Products of tens of rows with quantised weights, which are decoded in registers and lose nothing.

use dipper_ops::operations::{Epilogue, Linear};
use dipper_ops::{Format, Result};

use crate::kernel::Argument::{Pointer, Stack, Value, Word, Write};
use crate::kernel::Kernel;
use crate::operations::epilogue_bytes;
use crate::operations::tiles::{self, STEP, Tile, WARPGROUP_TOKENS};
use crate::{Cuda, WORKSPACE_BYTES};

/// Tensor cores cut their sums off, so the error grows with the columns. FP8's rows are taken in parts of so many steps.
const MOST_FP8_STEPS: usize = 64;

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
    ];
    let blocks = token_tiles * weights.rows.div_ceil(tile.rows);
    let (kernel, grid, constants) = tile.prepare(cuda, &TILED, weights.format, blocks);
    let steps = weights.columns / STEP;
    let has_parts = matches!(weights.format, Format::Fp8Blocks(_)) && !matches!(epilogue, Epilogue::Scale(_));
    let most_steps = if has_parts { MOST_FP8_STEPS } else { steps };
    (0..steps).step_by(most_steps).try_for_each(|first_step| {
        let epilogue = epilogue_bytes(if first_step == 0 { epilogue } else { Epilogue::Accumulate });
        let part = [
            ("epilogue", Value("Epilogue", 4, &epilogue)),
            ("first_step", Word(first_step)),
            ("most_steps", Word(most_steps)),
        ];
        cuda.launch(kernel, grid, &[&constants, &arguments, &part])
    })
}
