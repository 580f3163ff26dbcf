//! Cases at the edges of kernels for steps of a few rows, which divide weights and contexts between many blocks.

use super::Case;
use super::Size::Small;
use super::mixers::attention;
use super::products::{experts, head_linear, linear};
use crate::Format;
use crate::operations::Epilogue;

pub(super) fn add(cases: &mut Vec<Case>) {
    for format in Format::ALL {
        // Rows that take a warp several steps, and more rows than a block keeps sums for.
        let shapes = [[1, 21, 17_440], [8, 16_500, 32]];
        cases.extend(shapes.map(|shape| linear(format, shape, Epilogue::Store, Small).with_weights(format)));
    }
    // Inputs of which shared memory holds only some at once, and none.
    cases.extend([[7, 9, 8200], [1, 5, 60_000]].map(|shape| linear(Format::Bf16, shape, Epilogue::Accumulate, Small)));
    // As many choices as a warp has lanes, and more.
    cases.extend([32, 33].map(|chosen| experts(Format::Bf16, [2, chosen, 40], [32, 32], 3..38, Small)));
    cases.push(head_linear([3, 2, 19, 264, 6], Format::Bf16, Small));
    // MLA's widths in one split and in several.
    cases.extend([[2, 64], [3, 65]].map(|rows| attention(rows, [8, 1], [576, 512], Small)));
    // MLA on tensor cores: either side of the shortest context, rows that end apart, and K3's widths.
    cases.extend([[1, 1535], [3, 1537]].map(|rows| attention(rows, [64, 1], [144, 128], Small)));
    cases.push(attention([1, 1536], [32, 1], [576, 512], Small));
    // Heads that share a block's reads, the widest heads, and wider ones.
    cases.push(attention([8, 700], [32, 2], [128, 128], Small));
    cases.extend([640, 644].map(|width| attention([1, 9], [2, 1], [width, width], Small)));
}
