//! Products in the reference's order, for `linear` and `head_linear`.

use dipper_ops::Result;
use dipper_ops::operations::Linear;

use crate::Cuda;
use crate::kernel::Argument::{Constant, Read, Stack, Value, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::operations::epilogue_bytes;

/// The products themselves, which experts use too.
pub const PRODUCTS: &str = include_str!("products.cuh");
/// The rows of the matrix that a block takes, and the most tokens.
pub const TILE: usize = 32;
/// Up to this many tokens are taken straight from memory, without a tile.
pub const FEW_TOKENS: usize = 8;
/// The tiles of tokens that meet all of the matrix before the next ones start, so that they stay in the cache.
const BAND: usize = 16;

static LINEAR: Kernel = Kernel { entry: "linear", sources: &[PRODUCTS, include_str!("plain.cu")] };

/// With several matrices, each takes its own part of the input's and the output's rows, and what is left of a part
/// beyond the matrix's columns is copied.
pub fn record(cuda: &mut Cuda, &Linear { input, weights, epilogue, output }: &Linear) -> Result<()> {
    let tokens = match input.rows() {
        0 | 1 => 1,
        2..=FEW_TOKENS => FEW_TOKENS,
        _ => TILE,
    };
    let tiles = input.rows().div_ceil(tokens);
    let (band, epilogue) = (tiles.min(BAND), epilogue_bytes(epilogue));
    let arguments = [
        ("TOKENS", Constant(tokens)),
        ("weights", Stack(weights)),
        ("input", Read(input)),
        ("output", Write(output)),
        ("tokens", Word(input.rows())),
        ("band", Word(band)),
        ("carried", Word(input.width() / weights.count - weights.columns)),
        ("epilogue", Value("Epilogue", 4, &epilogue)),
    ];
    let blocks = [band * weights.rows.div_ceil(TILE), tiles.div_ceil(BAND), weights.count];
    cuda.launch(&LINEAR, Grid { blocks, ..Grid::new(1, Grid::THREADS) }, &[&arguments])
}
