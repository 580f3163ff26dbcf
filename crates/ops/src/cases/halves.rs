//! Cases for kernels that round activations to 16 bits: inputs that lose nothing by it and so face the tight
//! tolerance, and sizes far outside the range of FP16.

use super::Rounding::{Halves, Sums};
use super::Size::Small;
use super::blocks::OUTLIER;
use super::{Case, Stage};
use crate::math::to_bf16;
use crate::operations::{Affine, Attention, Epilogue, Linear};
use crate::{Format, Matrix, Result, Tensor, random_values};

pub(super) fn probes() -> [Case; 2] {
    [affine([70, 80, 104]), matching([70, 150], [2, 1], 128, false)]
}

pub(super) fn add(cases: &mut Vec<Case>) {
    cases.extend(probes());
    cases.extend([[33, 4, 8], [300, 264, 72], [129, 132, 1056]].map(affine));
    cases.extend([Epilogue::Store, Epilogue::Scale(0.3)].map(uneven_linear));
    for (width, causal) in [(16, true), (64, false), (72, false), (128, true)] {
        cases.push(matching([130, 300], [4, 2], width, causal));
        cases.push(rising(width, causal));
    }
    cases.push(matching([33, 4200], [64, 1], 8, true));
    cases.extend([1e-12, 1.0].map(sink));
}

/// Whole numbers of seven bits, times a power of two for each row.
fn representable(stage: &mut Stage, rows: usize, width: usize, power: impl Fn(usize) -> i32) -> Vec<f32> {
    let values = random_values(rows * width, 127.0, stage.next_seed());
    values.iter().enumerate().map(|(index, value)| value.round() * 2f32.powi(power(index / width))).collect()
}

fn tensor(stage: &mut Stage, width: usize, values: &[f32]) -> Result<Tensor> {
    stage.words(width, bytemuck::cast_slice(values))
}

fn affine([inputs, rows, columns]: [usize; 3]) -> Case {
    Case::new(format!("affine Bf16 {inputs} by [{rows}, {columns}] without rounding"), Small, Sums, move |stage| {
        let input = representable(stage, inputs, columns, |row| 10 + row as i32 % 3);
        Ok(Affine {
            input: tensor(stage, columns, &input)?,
            weights: stage.weights(Format::Bf16, 1, rows, columns)?,
            bias: stage.input(1, rows, OUTLIER)?,
            output: stage.output(inputs, rows)?,
        })
    })
}

/// Inputs from 2⁻⁴⁰ to 2⁴⁷, one of them zero. The weights of odd rows are 2³⁰ times smaller than those of even rows,
/// and each input meets only one of the two kinds, so neither hides behind the other.
fn uneven_linear(epilogue: Epilogue) -> Case {
    let [inputs, rows, columns] = [90, 48, 64];
    Case::new(format!("linear Bf16 of uneven sizes {epilogue:?}"), Small, Sums, move |stage| {
        let mut input = representable(stage, inputs, columns, |row| row as i32 % 9 * 10 - 40);
        let mut weights = representable(stage, rows, columns, |row| 12 - row as i32 % 2 * 30 - row as i32 % 3);
        for (row, values) in input.chunks_mut(columns).enumerate().chain(weights.chunks_mut(columns).enumerate()) {
            values[row % 2 * columns / 2..][..columns / 2].fill(0.0);
        }
        input[..columns].fill(0.0);
        let codes: Vec<u8> = weights.iter().flat_map(|weight| to_bf16(*weight).to_le_bytes()).collect();
        Ok(Linear {
            input: tensor(stage, columns, &input)?,
            weights: stage.load(&[Matrix::from_joined(Format::Bf16, rows, columns, codes.into())?])?,
            epilogue,
            output: stage.output_by_row(inputs, rows)?,
        })
    })
}

/// Each query and key is of one of five kinds, and a query takes the plain mean of the values of its own kind, so no
/// share needs rounding. The last kind first comes late among the positions.
fn matching([rows, positions]: [usize; 2], [heads, key_heads]: [usize; 2], width: usize, causal: bool) -> Case {
    let name = format!("attention of {rows} on {positions} that match, {heads} heads of {width}, causal={causal}");
    Case::new(name, Small, Sums, move |stage| {
        let of_kinds = |count: usize, size: f32, kind: &dyn Fn(usize) -> usize| -> Vec<f32> {
            (0..count * width).map(|index| if index % width % 5 == kind(index / width) { size } else { 0.0 }).collect()
        };
        let query = of_kinds(rows * heads, 1.0 / 1024.0, &|query| query * 3 % 5);
        let keys = of_kinds(positions * key_heads, 262_144.0, &|key| key / key_heads % if key < 100 { 4 } else { 5 });
        let values = representable(stage, positions, key_heads * width, |position| 12 - position as i32 % 3);
        Ok(Attention {
            query: tensor(stage, heads * width, &query)?,
            keys: tensor(stage, key_heads * width, &keys)?,
            values: tensor(stage, key_heads * width, &values)?,
            heads,
            key_heads,
            scale: 0.25,
            causal,
            output: stage.output(rows, heads * width)?,
        })
    })
}

/// Scores that rise or fall by up to 40 along the positions, so that the largest so far keeps changing.
fn rising(width: usize, causal: bool) -> Case {
    let [rows, positions] = [100, 400];
    Case::new(format!("attention with rising scores, heads of {width}, causal={causal}"), Small, Halves, move |stage| {
        let [mut query, mut keys] = [rows, positions].map(|count| random_values(count * width, 1.0, stage.next_seed()));
        query.iter_mut().step_by(width).zip(0..).for_each(|(slope, row)| *slope = (row % 9 - 4) as f32 * 8.0);
        keys.iter_mut().step_by(width).zip(0..).for_each(|(height, position)| *height = (position / 10) as f32 / 4.0);
        Ok(Attention {
            query: tensor(stage, width, &query)?,
            keys: tensor(stage, width, &keys)?,
            values: stage.input(positions, width, 1.0)?,
            heads: 1,
            key_heads: 1,
            scale: 0.125,
            causal,
            output: stage.output(rows, width)?,
        })
    })
}

/// One value is an outlier that only the even rows attend to. The odd ones must not lose their precision by it.
fn sink(unit: f32) -> Case {
    let [rows, positions, width] = [40, 200, 64];
    Case::new(format!("attention beside an outlier, in units of {unit:e}"), Small, Halves, move |stage| {
        let [mut query, mut keys, mut values] = [(rows, 1.0), (positions, 1.0), (positions, 0.02 * unit)]
            .map(|(count, limit)| random_values(count * width, limit, stage.next_seed()));
        query.iter_mut().step_by(width).zip([1.0, -1.0].iter().cycle()).for_each(|(value, sign)| *value = *sign);
        keys[70 * width] = 512.0;
        values[70 * width..][..width].fill(OUTLIER * unit);
        Ok(Attention {
            query: tensor(stage, width, &query)?,
            keys: tensor(stage, width, &keys)?,
            values: tensor(stage, width, &values)?,
            heads: 1,
            key_heads: 1,
            scale: 0.125,
            causal: false,
            output: stage.output_by_row(rows, width)?,
        })
    })
}
