//! Runs the chosen experts, and adds their results up. The host never sees the choices.

use dipper_ops::operations::{Combine, Experts};
use dipper_ops::{Result, Tensor};

use super::elementwise::Update;
use super::linear::{Division, FEW_VECTORS, Product, Selection, tile_size};
use crate::Gpu;
use crate::kernel::Argument::{Constant, Read, ReadWords, Word, Write, WriteWords};
use crate::kernel::Kernel;
use crate::launch::Grid;

static SORT: Kernel = Kernel { entry: "sort_pairs", sources: &[include_str!("experts.wgsl")] };
static COMBINE: Kernel = Kernel { entry: "combine", sources: &[include_str!("combine.wgsl")] };

/// The most experts in a stack whose pairs can be sorted. A larger stack is multiplied pair by pair.
const MOST_SORTED_EXPERTS: usize = 2048;

pub fn record(gpu: &mut Gpu, experts: &Experts, exact: bool) -> Result<()> {
    let Experts { gate, up, down, first, .. } = *experts;
    for batch in gpu.batches(experts.input.rows(), usize::MAX, &[experts.input, experts.scratch, experts.output]) {
        let [input, choices, inner, output] =
            [experts.input, experts.choices, experts.scratch, experts.output].map(|tensor| batch.of(tensor));
        let sorted = sort(gpu, choices, first, gate.count, exact)?;
        let selection = Selection::Chosen { choices, first, sorted };
        let activate = Update::Activate(experts.activation);
        Product { input, weights: gate, selection, bias: None, update: Update::Store, output: inner }
            .record(gpu, exact)?;
        Product { input, weights: up, selection, bias: None, update: activate, output: inner }.record(gpu, exact)?;
        Product { input: inner, weights: down, selection, bias: None, update: Update::Store, output }
            .record(gpu, exact)?;
    }
    Ok(())
}

/// Sorts the pairs of a row and a choice by expert, if there are enough rows for an expert to fill a tile.
///
/// Since only the device knows how often each expert was chosen, the division is an upper bound.
/// The exact kernel has no tiles, and gains from a list only where the stack lacks most of the chosen experts.
fn sort(gpu: &mut Gpu, choices: Tensor, first: usize, count: usize, exact: bool) -> Result<Option<Division>> {
    const ALL: usize = 1 << 30;
    let pairs = choices.rows() * choices.width().min(count);
    let (few, tile_size) = if exact { (ALL, ALL) } else { (FEW_VECTORS, tile_size(pairs / count)) };
    // An expert's last tile need not be full.
    let tiles = pairs / tile_size + count.min(pairs / (few + 1));
    let singles = pairs.min(count * few);
    if choices.rows() <= FEW_VECTORS
        || (exact && pairs == choices.size())
        || count > MOST_SORTED_EXPERTS
        || tiles * tile_size + singles > gpu.workspace.size()
    {
        return Ok(None);
    }
    let arguments = [
        ("MOST_EXPERTS", Constant(MOST_SORTED_EXPERTS)),
        ("FEW", Constant(few)),
        ("choices", ReadWords(choices)),
        ("sorted", WriteWords(gpu.workspace)),
        ("pairs", Word(choices.size())),
        ("first_choice", Word(first)),
        ("experts", Word(count)),
        ("tile_size", Word(tile_size)),
        ("first_single", Word(tiles * tile_size)),
        ("slots", Word(tiles * tile_size + singles)),
    ];
    gpu.launch(&SORT, Grid::new(1, Grid::THREADS), &[&arguments])?;
    Ok(Some(Division { tiles, tile_size, singles }))
}

pub fn combine(gpu: &mut Gpu, combine: &Combine) -> Result<()> {
    for batch in gpu.batches(combine.output.rows(), usize::MAX, &[combine.results, combine.weights, combine.output]) {
        let output = batch.of(combine.output);
        let arguments = [
            ("results", Read(batch.of(combine.results))),
            ("weights", Read(batch.of(combine.weights))),
            ("output", Write(output)),
            ("CHOSEN", Constant(combine.weights.width())),
            ("count", Word(output.size())),
            ("width", Word(output.width())),
        ];
        gpu.launch(&COMBINE, Grid::covering(output.size()), &[&arguments])?;
    }
    Ok(())
}
