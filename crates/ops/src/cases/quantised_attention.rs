//! Cases of attention in 8 bits.

use super::Size::{Real, Small};
use super::{Case, Rounding, Size, Stage};
use crate::operations::{Attention, QuantisedAttention};
use crate::{Result, Tensor, random_values};

/// Makes an input of a random value within ±2, given its row and its channel of the head.
type Shaping = fn(f32, usize, usize) -> f32;

const AS_IS: Shaping = |value, _, _| value;

pub(super) fn add(cases: &mut Vec<Case>) {
    let mut add = |label: &str, [rows, positions, heads, width]: [usize; 4], shapings: [Shaping; 3], size: Size| {
        let name = format!("quantised_attention {label} of {rows} on {positions}, {heads} heads of {width}");
        cases.push(Case::new(name, size, Rounding::AttentionCodes, move |stage| {
            Ok(QuantisedAttention(Attention {
                query: input(stage, [rows, heads, width], shapings[0])?,
                keys: input(stage, [positions, heads, width], shapings[1])?,
                values: input(stage, [positions, heads, width], shapings[2])?,
                heads,
                key_heads: heads,
                scale: 1.0 / (width as f32).sqrt(),
                causal: false,
                output: stage.output(rows, heads * width)?,
            }))
        }));
    };
    // Both sides of a tile of keys and of a block of rows, and more tiles than are in flight at once.
    for shape in [[1, 1, 1, 8], [5, 127, 3, 22], [17, 128, 1, 72], [193, 257, 2, 16], [20, 1030, 1, 128]] {
        add("random", shape, [AS_IS; 3], Small);
    }
    add("random", [256, 1920, 56, 128], [AS_IS; 3], Real);

    let offset: Shaping = |value, _, channel| value + 100.0 * (channel % 5) as f32;
    let large_channel: Shaping = |value, _, channel| if channel == 3 { 200.0 * value } else { value };
    let small_channel: Shaping = |value, _, channel| if channel == 3 { value / 200.0 } else { value };
    let nothing: Shaping = |_, _, _| 0.0;
    for (label, shapings) in [
        ("with an offset in the keys", [AS_IS, offset, AS_IS]),
        ("with a large channel in the keys", [small_channel, large_channel, AS_IS]),
        ("with huge values", [AS_IS, AS_IS, |value, _, _| value * super::blocks::OUTLIER]),
        ("with keys of zero", [AS_IS, nothing, AS_IS]),
        ("with rising scores", [|value, _, _| value + 1.0, |value, row, _| value + (row / 128) as f32, AS_IS]),
    ] {
        add(label, [16, 300, 1, 128], shapings, Small);
    }
}

fn input(stage: &mut Stage, [rows, heads, width]: [usize; 3], shaping: Shaping) -> Result<Tensor> {
    let values = random_values(rows * heads * width, 2.0, stage.next_seed()).into_iter().enumerate();
    let words = values.map(|(at, value)| shaping(value, at / (heads * width), at % width).to_bits());
    stage.words(heads * width, &words.collect::<Vec<_>>())
}
