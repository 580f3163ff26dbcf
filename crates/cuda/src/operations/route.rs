//! Chooses each row's experts.

use dipper_ops::Result;
use dipper_ops::operations::{Route, Scoring};

use crate::Cuda;
use crate::kernel::Argument::{Number, Optional, Read, Word, Words, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

/// Up to this many rows, the time is a row's latency, and every expert gets a thread.
const FEW_ROWS: usize = 64;

static ROUTE: Kernel = Kernel { entry: "route", sources: &[include_str!("route.cu")] };

pub fn record(cuda: &mut Cuda, route: &Route) -> Result<()> {
    let ([rows, experts], chosen) = (route.logits.shape(), route.choices.width());
    let arguments = [
        ("logits", Read(route.logits)),
        ("bias", Optional(route.bias)),
        ("choices", Words(Some(route.choices))),
        ("weights", Write(route.weights)),
        ("experts", Word(experts)),
        ("chosen", Word(chosen)),
        ("groups", Word(route.groups.map_or(0, |groups| groups.count))),
        ("kept_groups", Word(route.groups.map_or(0, |groups| groups.kept))),
        ("is_softmax", Word((route.scoring == Scoring::Softmax).into())),
        ("renormalises", Word(route.renormalise.into())),
        ("scale", Number(route.scale)),
    ];
    let threads = if rows <= FEW_ROWS && experts > 128 { 1024 } else { 128 };
    cuda.launch(&ROUTE, Grid::new(rows, threads).with_shared(4 * (3 * experts + chosen)), &[&arguments])
}
