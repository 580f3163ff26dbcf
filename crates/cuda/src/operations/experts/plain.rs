//! Experts in the reference's order: one launch for each of the three matrices.

use dipper_ops::Result;
use dipper_ops::operations::Experts;

use crate::kernel::Argument::{Constant, Pointer, Read, Stack, Value, Word, Words, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::operations::activation_bytes;
use crate::operations::linear::plain::{FEW_TOKENS, PRODUCTS, TILE};
use crate::{Cuda, WORKSPACE_BYTES};

/// The mean number of rows for an expert from which a tile beats reading its weights for each.
const ROWS_WORTH_A_TILE: usize = 4;

static GATHER: Kernel = Kernel { entry: "gather_pairs", sources: &[include_str!("plain_gather.cu")] };
static PRODUCT: Kernel = Kernel { entry: "expert_product", sources: &[PRODUCTS, include_str!("plain.cu")] };

pub fn record(cuda: &mut Cuda, experts: &Experts) -> Result<()> {
    let &Experts { input, choices, first, gate, up, down, activation, scratch, output } = experts;
    let (pairs, activation) = (choices.size(), activation_bytes(activation));
    let most_tiles = pairs / TILE + gate.count;
    let is_tiled = input.rows() > FEW_TOKENS
        && pairs >= ROWS_WORTH_A_TILE * gate.count
        && 4 * (most_tiles * TILE + gate.count) <= WORKSPACE_BYTES;
    let (tokens, tiles) = if is_tiled { (TILE, most_tiles) } else { (1, pairs) };
    let routing = [
        ("TOKENS", Constant(tokens)),
        ("choices", Words(Some(choices))),
        ("members", Pointer("u32", cuda.workspace)),
        ("first", Word(first)),
        ("tiles", Word(tiles)),
    ];
    if is_tiled {
        let sizes = [("pairs", Word(pairs)), ("experts", Word(gate.count))];
        cuda.launch(&GATHER, Grid::new(1, 1024), &[&routing, &sizes])?;
    }
    let chosen = choices.width();
    let products = [(gate, input, chosen, scratch), (up, input, chosen, scratch), (down, scratch, 1, output)];
    products.into_iter().enumerate().try_for_each(|(index, (weights, input, pairs_per_input, output))| {
        let arguments = [
            ("weights", Stack(weights)),
            ("input", Read(input)),
            ("output", Write(output)),
            ("pairs_per_input", Word(pairs_per_input)),
            ("activates", Word((index == 1).into())),
            ("activation", Value("Activation", 4, &activation)),
        ];
        cuda.launch(&PRODUCT, Grid::new(tiles * weights.rows.div_ceil(TILE), Grid::THREADS), &[&routing, &arguments])
    })
}
