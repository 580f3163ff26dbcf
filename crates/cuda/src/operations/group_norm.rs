//! Group normalisation with its SiLU.
//!
//! Each channel is added up over blocks of pixels, and a warp adds up a group's blocks. The reference's order takes one
//! such pass for the mean and one for the variance; otherwise one pass finds both.

use dipper_ops::operations::GroupNorm;
use dipper_ops::{Error, Result};

use super::rows::pack;
use crate::driver::Address;
use crate::kernel::Argument::{Constant, Long, Number, Pointer, Read, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::{Cuda, WORKSPACE_BYTES};

const WARP: usize = 32;

const PASSES: &str = include_str!("group_norm.cuh");
static BLOCKS: Kernel = Kernel { entry: "sum_blocks", sources: &[PASSES, include_str!("group_norm_blocks.cu")] };
static GROUPS: Kernel = Kernel { entry: "sum_groups", sources: &[PASSES, include_str!("group_norm_groups.cu")] };
static APPLY: Kernel = Kernel { entry: "group_norm", sources: &[include_str!("group_norm.cu")] };

/// `Pass` in the kernels.
#[derive(Clone, Copy)]
enum Pass {
    Mean,
    Variance,
    Both,
}

pub fn record(cuda: &mut Cuda, norm: &GroupNorm, exact: bool) -> Result<()> {
    let (pixels, channels) = (norm.input.rows() / norm.frames, norm.input.width());
    // Two numbers for each channel of each block, and two for each channel of the frame.
    let at_once = WORKSPACE_BYTES / (8 * channels * (pixels.div_ceil(GroupNorm::BLOCK) + 1));
    if at_once == 0 {
        return Err(Error::Unsupported(format!("a frame of [{pixels}, {channels}] is too large for a GPU")));
    }
    (0..norm.frames).step_by(at_once).try_for_each(|first| {
        let frames = at_once.min(norm.frames - first);
        let [input, output] = [norm.input, norm.output].map(|all| all.slice(first * pixels..(first + frames) * pixels));
        record_frames(cuda, &GroupNorm { input, frames, output, ..*norm }, exact)
    })
}

/// Normalises frames whose sums fit in the workspace.
fn record_frames(cuda: &mut Cuda, norm: &GroupNorm, exact: bool) -> Result<()> {
    let &GroupNorm { input, frames, groups, weight, bias, epsilon, output } = norm;
    let (pixels, channels) = (input.rows() / frames, input.width());
    let blocks = pixels.div_ceil(GroupNorm::BLOCK);
    // The statistics are kept for each channel, so that they load as the weights do.
    let after = |tables: usize| Pointer("float", cuda.workspace + (4 * tables * frames * channels) as Address);
    let common = [
        ("input", Read(input)),
        ("means", after(0)),
        ("inverses", after(1)),
        ("pixels", Word(pixels)),
        ("channels", Word(channels)),
    ];
    let sums = after(2);
    for pass in if exact { &[Pass::Mean, Pass::Variance][..] } else { &[Pass::Both] } {
        let arguments = [
            ("PASS", Constant(*pass as usize)),
            ("BLOCK", Constant(GroupNorm::BLOCK)),
            ("sums", sums),
            ("frames", Word(frames)),
            ("blocks", Word(blocks)),
            ("groups", Word(groups)),
            ("epsilon", Number(epsilon)),
        ];
        cuda.launch(&BLOCKS, Grid::covering(frames * blocks * channels), &[&common, &arguments])?;
        cuda.launch(&GROUPS, Grid::new(frames * groups, WARP), &[&common, &arguments])?;
    }
    let pack = pack(cuda, [input, weight, bias, output], &[channels]);
    let arguments = [
        ("PACK", Constant(pack)),
        ("weight", Read(weight)),
        ("bias", Read(bias)),
        ("output", Write(output)),
        ("size", Long(input.size())),
    ];
    cuda.launch(&APPLY, Grid::covering(input.size() / pack), &[&common, &arguments])
}
