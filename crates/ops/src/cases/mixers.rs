//! Cases of the operations that mix the rows of a sequence.

use super::Rounding::{Elementwise, Sums};
use super::Size::{Real, Small};
use super::{Case, ROW_COUNTS, Rounding, Size, Stage};
use crate::operations::{Attention, Convolve, DeltaRule, Kda};
use crate::{Result, Tensor};

pub(super) fn add(cases: &mut Vec<Case>) {
    for rows in ROW_COUNTS {
        cases.push(attention([rows, rows + 3], [4, 2], [32, 32], Small));
        cases.push(kda([rows, 2, 32, 4], (rows % 2 == 0).then_some(-5.0), Small));
    }
    let block = Attention::BLOCK;
    for positions in [1, block - 1, block, block + 1, 2 * block + 40] {
        cases.push(attention([1, positions], [3, 3], [22, 22], Small));
        cases.push(attention([positions.min(19), positions], [5, 1], [96, 64], Small));
    }
    cases.push(attention([block + 9, block + 9], [2, 1], [21, 13], Small));
    // Enough queries to fill a large GPU without dividing the positions.
    cases.push(attention([20, block + 9], [144, 144], [4, 4], Small));
    cases.push(attention([2, block + 1], [14, 7], [64, 64], Small));
    cases.push(attention([1, block + 30], [16, 8], [64, 64], Small));
    cases.push(attention([1, 70 * block + 1], [2, 1], [8, 8], Small));
    cases.push(attention([256, 512], [16, 8], [64, 64], Real));
    cases.extend([[1, 4096], [16, 512]].map(|rows| attention(rows, [96, 1], [576, 512], Real)));

    cases.extend(
        [[1, 1, 1, 2], [5, 3, 20, 3], [2, 2, 64, 8], [300, 1, 128, 4]].map(|shape| kda(shape, Some(-5.0), Small)),
    );
    cases.extend([[1, 96, 128, 4], [64, 96, 128, 4]].map(|shape| kda(shape, Some(-5.0), Real)));

    for (rows, channels, taps) in [(1, 70, 4), (2, 33, 4), (17, 300, 2), (5, 64, 8)] {
        cases.push(Case::new(format!("convolve [{rows}, {channels}] by {taps}"), Small, Elementwise, move |stage| {
            Ok(Convolve {
                taps: stage.input(channels, taps, 1.0)?,
                history: stage.updated(taps - 1, channels, 2.0)?,
                target: stage.updated(rows, channels, 2.0)?,
            })
        }));
    }
    for (rows, heads, width, floor) in [(1, 2, 128, Some(-5.0)), (17, 3, 20, None), (9, 1, 72, Some(-1.5))] {
        cases.push(Case::new(format!("delta_rule [{rows}, {heads}, {width}] {floor:?}"), Small, Sums, move |stage| {
            let value = stage.updated(rows, heads * width, 2.0)?;
            delta_rule(stage, value, heads, floor)
        }));
    }
}

/// With a value narrower than the key, the cache is MLA's: the value is the start of the key.
pub(super) fn attention(
    [rows, positions]: [usize; 2],
    [heads, key_heads]: [usize; 2],
    [key_width, value_width]: [usize; 2],
    size: Size,
) -> Case {
    let name =
        format!("attention {rows} on {positions}, {heads} heads on {key_heads}, widths {key_width} {value_width}");
    Case::new(name, size, Rounding::of_attention(rows), move |stage| {
        let keys = stage.input(positions, key_heads * key_width, 2.0)?;
        Ok(Attention {
            query: stage.input(rows, heads * key_width, 2.0)?,
            keys,
            values: if value_width < key_width { keys } else { stage.input(positions, keys.width(), 2.0)? },
            heads,
            key_heads,
            scale: 1.5 / (key_width as f32).sqrt(),
            causal: true,
            output: stage.output(rows, heads * value_width)?,
        })
    })
}

pub(super) fn delta_rule(
    stage: &mut Stage,
    value: Tensor,
    heads: usize,
    decay_floor: Option<f32>,
) -> Result<DeltaRule> {
    let [rows, width] = value.shape();
    Ok(DeltaRule {
        query: stage.input(rows, width, 2.0)?,
        key: stage.input(rows, width, 2.0)?,
        value,
        decay_input: stage.input(rows, width, 4.0)?,
        decay_bias: stage.input(1, width, 4.0)?,
        log_rate: stage.input(1, heads, 1.0)?,
        decay_floor,
        strength: stage.input(rows, heads, 3.0)?,
        state: stage.updated(width, width / heads, 0.5)?,
    })
}

pub(super) fn kda([rows, heads, head_width, taps]: [usize; 4], floor: Option<f32>, size: Size) -> Case {
    Case::new(format!("kda [{rows}, {heads}, {head_width}] by {taps} {floor:?}"), size, Sums, move |stage| {
        let width = heads * head_width;
        let value = stage.input(rows, width, 2.0)?;
        Ok(Kda {
            taps: [stage.input(width, taps, 1.0)?, stage.input(width, taps, 1.0)?, stage.input(width, taps, 1.0)?],
            history: stage.updated(3 * (taps - 1), width, 2.0)?,
            rule: delta_rule(stage, value, heads, floor)?,
            norm: stage.input(1, head_width, 2.0)?,
            epsilon: 1e-5,
            gate: stage.input(rows, width, 3.0)?,
            output: stage.output(rows, width)?,
        })
    })
}
