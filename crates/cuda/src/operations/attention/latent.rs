//! Flash attention in BF16 for MLA's absorbed form: all heads share one wide key, whose start is the value.

use dipper_ops::Result;
use dipper_ops::operations::Attention;

use crate::blas::Operand;
use crate::kernel::Argument::{Constant, Number, Pointer, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::operations::round::Round;
use crate::{Cuda, WORKSPACE_BYTES};

/// Fewer rows would leave most of the card idle, and keep f32.
const FEWEST_ROWS: usize = 33;
/// The pairs of a row and a head that a block takes.
const QUERIES: usize = 64;
/// The positions that are rounded and attended to at once, so that a cache of any length fits in the workspace.
const SEGMENT: usize = 16_384;
/// Registers and shared memory have no room for more.
const WIDEST: [usize; 2] = [576, 512];
const KEY_BYTES: usize = 2 * SEGMENT * WIDEST[0];

const COMMON: &str = include_str!("latent.cuh");
static PORTABLE: Kernel = Kernel { entry: "latent_attention", sources: &[COMMON, include_str!("latent.cu")] };
static HOPPER: Kernel = Kernel {
    entry: "latent_attention_hopper",
    sources: &[include_str!("../../hopper.cuh"), COMMON, include_str!("latent_hopper.cu")],
};

/// Whether it serves an operation.
pub fn applies(cuda: &Cuda, attention: &Attention) -> bool {
    let &Attention { query, keys, values, heads, key_heads, output, .. } = attention;
    let widths = [attention.key_width(), attention.value_width()];
    query.rows() >= FEWEST_ROWS
        && (key_heads, values) == (1, keys)
        && widths.into_iter().zip(WIDEST).all(|(width, widest)| width.is_multiple_of(32) && width <= widest)
        && [query, output].into_iter().all(|tensor| cuda.address(tensor).is_multiple_of(16))
        && KEY_BYTES + 8 * query.rows() * heads <= WORKSPACE_BYTES
}

pub fn record(cuda: &mut Cuda, attention: &Attention) -> Result<()> {
    let (key_width, value_width) = (attention.key_width(), attention.value_width());
    let in_boxes = key_width.is_multiple_of(64) && matches!(value_width, 128 | 256 | 512);
    // The size of each kernel's `Tiles`.
    let (kernel, shared_bytes) = match cuda.architecture.is_hopper() && in_boxes {
        true => (&HOPPER, 3 * 64 * 2 * key_width + (9 << 10)),
        false => (&PORTABLE, 2 * 32 * (2 * key_width + 16) + (16 << 10)),
    };
    let (keys, queries) = (attention.keys, attention.query.rows() * attention.heads);
    for first in (0..keys.rows()).step_by(SEGMENT) {
        let positions = SEGMENT.min(keys.rows() - first);
        let segment = Operand::f32(cuda.address(keys), key_width).at(first, 0);
        let rounded = Round::rows(segment, positions, cuda.workspace).launch(cuda)?;
        let arguments = [
            ("KEY_WIDTH", Constant(key_width)),
            ("VALUE_WIDTH", Constant(value_width)),
            ("SHARED_BYTES", Constant(shared_bytes)),
            ("query", Read(attention.query)),
            ("keys", Pointer("const uint4", rounded.address)),
            ("softmaxes", Pointer("float2", cuda.workspace + KEY_BYTES as u64)),
            ("output", Write(attention.output)),
            ("queries", Word(queries)),
            ("heads", Word(attention.heads)),
            ("first", Word(first)),
            ("positions", Word(positions)),
            ("reach", Word(attention.positions_seen(0))),
            ("scale", Number(attention.scale * std::f32::consts::LOG2_E)),
        ];
        cuda.launch(kernel, Grid::new(queries.div_ceil(QUERIES), 256).with_shared(shared_bytes), &[&arguments])?;
    }
    Ok(())
}
