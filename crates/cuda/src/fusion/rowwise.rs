//! Runs of small operations, which cost only their launches.

use dipper_ops::Result;
use dipper_ops::operations::{Add, Combine, Duplicate, Rotate};

use super::are_apart;
use crate::Cuda;
use crate::kernel::Argument::{Number, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static ROTATE: Kernel = Kernel { entry: "rotate_and_cache", sources: &[include_str!("rotate.cu")] };
static COMBINE: Kernel = Kernel { entry: "combine_and_add", sources: &[include_str!("combine.cu")] };

/// Turns a query and a key, and copies that key and a value of its shape to their caches.
pub fn rotate_and_cache(
    cuda: &mut Cuda,
    [query, key]: [Rotate; 2],
    [keys, values]: [Duplicate; 2],
) -> Result<Option<usize>> {
    let written = [query.target, key.target, keys.output, values.output];
    if query.angles != key.angles
        || !(query.is_whole() && key.is_whole())
        || keys.input != key.target
        || values.input.shape() != key.target.shape()
        || !are_apart(&written, &[key.angles, values.input])
    {
        return Ok(None);
    }
    let arguments = [
        ("angles", Read(key.angles)),
        ("query", Write(query.target)),
        ("key", Write(key.target)),
        ("value", Read(values.input)),
        ("keys", Write(keys.output)),
        ("values", Write(values.output)),
        ("half", Word(key.angles.width() / 2)),
        ("query_width", Word(query.target.width())),
        ("key_width", Word(key.target.width())),
    ];
    let grid = by_row((query.target.width() + key.target.width()) / 2, key.target.rows());
    cuda.launch(&ROTATE, grid, &[&arguments]).map(|()| Some(4))
}

/// Adds the experts' results up, and that sum to another.
pub fn combine_and_add(
    cuda: &mut Cuda,
    &Combine { results, weights, output }: &Combine,
    add: &Add,
) -> Result<Option<usize>> {
    if add.input != output || !are_apart(&[output, add.target], &[results, weights]) {
        return Ok(None);
    }
    let arguments = [
        ("results", Read(results)),
        ("weights", Read(weights)),
        ("output", Write(output)),
        ("total", Write(add.target)),
        ("share", Number(add.scale)),
        ("chosen", Word(weights.width())),
        ("width", Word(output.width())),
    ];
    cuda.launch(&COMBINE, by_row(output.width(), output.rows()), &[&arguments]).map(|()| Some(2))
}

/// A thread for each of a row's `items`, with the rows along y.
fn by_row(items: usize, rows: usize) -> Grid {
    let grid = Grid::covering(items);
    Grid { blocks: [grid.blocks[0], rows, 1], ..grid }
}
