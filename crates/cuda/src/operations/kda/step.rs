//! KDA for a few rows, in one launch that reads and writes the state once.

use dipper_ops::Result;
use dipper_ops::operations::Kda;

use crate::Cuda;
use crate::kernel::Argument::{Constant, Number, Read, Records, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;
use crate::operations::vector::{MOST_TOKENS, is_in_quads};

static STEP: Kernel = Kernel { entry: "kda_step", sources: &[include_str!("step.cu")] };

/// The widest head: four channels for each lane of a warp.
const WIDEST: usize = 128;
const THREADS: usize = 4 * WIDEST;

pub fn applies(cuda: &Cuda, kda: &Kda) -> bool {
    kda.output.rows() <= MOST_TOKENS
        && kda.rule.state.width() <= WIDEST
        && kda.taps.iter().all(|taps| taps.shape() == kda.taps[0].shape())
        && is_in_quads(cuda, [kda.rule.state, kda.norm, kda.gate, kda.output])
}

pub fn record(cuda: &mut Cuda, &Kda { taps, history, rule, norm, epsilon, gate, output }: &Kda) -> Result<()> {
    let sources =
        [(rule.query, taps[0]), (rule.key, taps[1]), (rule.value, taps[2]), (rule.decay_input, rule.decay_bias)]
            .map(|(input, parameters)| [("input", Read(input)), ("parameters", Read(parameters))]);
    let arguments = [
        ("TAPS", Constant(taps[0].width())),
        ("sources", Records(sources.len(), sources.as_flattened())),
        ("history", Write(history)),
        ("state", Write(rule.state)),
        ("log_rate", Read(rule.log_rate)),
        ("strength", Read(rule.strength)),
        ("norm", Read(norm)),
        ("gate", Read(gate)),
        ("output", Write(output)),
        ("rows", Word(output.rows())),
        ("width", Word(rule.state.width())),
        ("has_floor", Word(rule.decay_floor.is_some().into())),
        ("floor", Number(rule.decay_floor.unwrap_or_default())),
        ("epsilon", Number(epsilon)),
    ];
    // The prepared channels, and two sets of sums for each warp.
    let shared_bytes = 4 * (THREADS + 2 * THREADS / 32 * WIDEST);
    cuda.launch(&STEP, Grid::new(rule.strength.width(), THREADS).with_shared(shared_bytes), &[&arguments])
}
