//! Cases for the kernels that take a prompt's many rows through a text model, on both sides of their thresholds.

use super::Rounding::{Halves, Sums};
use super::Size::{Real, Small};
use super::mixers::{attention, delta_rule, kda};
use super::products::{experts, head_linear, linear};
use super::{Case, Size};
use crate::operations::{Attention, DeltaRule, Epilogue, Linear};
use crate::{Format, Matrix, random_values};

pub(super) fn add(cases: &mut Vec<Case>) {
    for format in [Format::Bf16, Format::Mxfp4, Format::Int8, Format::Int4] {
        let mut new = vec![
            experts(format, [8, 2, 3], [128, 128], 0..3, Small),
            experts(format, [9, 3, 5], [256, 128], 1..4, Small),
            experts(format, [70, 2, 3], [128, 384], 0..3, Small),
            experts(format, [170, 2, 2], [128, 128], 0..2, Small),
            experts(format, [40, 1, 2], [384, 128], 1..2, Small),
            experts(format, [1400, 1, 9], [128, 128], 3..4, Small),
        ];
        if format.is_grouped() {
            let epilogues = [Epilogue::Store, Epilogue::Accumulate, Epilogue::Scale(0.3)].into_iter().cycle();
            let shapes = [[8, 37, 128], [9, 37, 128], [32, 130, 896], [33, 70, 384], [81, 20, 256], [320, 17, 128]];
            new.extend(epilogues.zip(shapes).map(|(epilogue, shape)| linear(format, shape, epilogue, Small)));
            new.push(rounded_linear(format, [321, 70, 352], Epilogue::Accumulate, false));
            new.push(rounded_linear(format, [321, 70, 352], Epilogue::Store, true));
        }
        cases.extend(new.into_iter().map(|case| case.with_weights(format)));
    }
    cases.push(rounded_linear(Format::Mxfp4, [321, 3, 8224], Epilogue::Scale(0.3), true));
    cases.extend([4095..4096, 4096..4097].map(|held| experts(Format::Mxfp4, [9, 1500, 4100], [128, 128], held, Real)));
    // A lone expert that has some of many rows, or hardly any; then one of Kimi K3's.
    cases.extend([[4000, 1, 20], [4000, 1, 700]].map(|shape| experts(Format::Mxfp4, shape, [128, 128], 3..4, Small)));
    cases.push(experts(Format::Mxfp4, [4096, 1, 28], [3584, 3072], 0..1, Real));
    cases.extend([64, 100].map(|tokens| linear(Format::Int8, [tokens, 9000, 256], Epilogue::Store, Real)));
    cases.extend([[70, 2, 258, 136, 70], [9, 3, 128, 256, 0]].map(|shape| head_linear(shape, Format::Bf16, Small)));

    cases.extend([32, 33].map(|rows| attention([rows, 40], [3, 1], [576, 512], Small)));
    cases.push(attention([70, 200], [2, 1], [192, 128], Small));
    cases.push(attention([40, 40], [5, 1], [96, 64], Small));
    cases.push(matching([40, 150], 3, [576, 512], true, Small));
    cases.push(matching([40, 150], 2, [160, 96], false, Small));
    cases.push(matching([40, 16_400], 5, [192, 128], true, Real));
    cases.push(attention([33, 33_000], [2, 1], [192, 128], Real));

    cases.extend([[40, 2, 64, 8], [35, 2, 128, 2]].map(|shape| kda(shape, None, Small)));
    for (width, floor, bias) in [(128, None, 300.0), (64, Some(-40.0), 9.0), (128, Some(-5.0), -14.0)] {
        cases.push(uneven_decays([50, width], floor, bias, Small));
    }
    cases.push(uneven_decays([8192, 128], Some(-5.0), -14.0, Real));
}

/// With enough rows, a device may decode weights to 16 bits first. That rounds an integer times its scale, unless the
/// scales are `powers` of two.
fn rounded_linear(format: Format, [tokens, rows, columns]: [usize; 3], epilogue: Epilogue, powers: bool) -> Case {
    let name = format!("linear {format:?} {tokens} x [{rows}, {columns}] {epilogue:?}, scales are powers={powers}");
    Case::new(name, Small, if powers || format == Format::Mxfp4 { Sums } else { Halves }, move |stage| {
        let random = Matrix::random(format, rows, columns, stage.next_seed())?;
        let mut scales = random.scales().to_vec();
        if powers && format != Format::Mxfp4 {
            scales.iter_mut().step_by(2).for_each(|low_byte| *low_byte &= 0x80);
        }
        Ok(Linear {
            input: stage.input_on_grid(tokens, columns)?,
            weights: stage.load(&[Matrix::new(format, rows, columns, random.codes().clone(), scales.into())?])?,
            epilogue,
            output: stage.updated(tokens, rows, 1.0)?,
        })
    })
}

/// MLA's form, in which nothing needs rounding: a query takes the plain mean of the positions of its own kind, which the
/// last five channels name. The last kind first comes late.
fn matching([rows, positions]: [usize; 2], heads: usize, widths: [usize; 2], causal: bool, size: Size) -> Case {
    let [key_width, value_width] = widths;
    let name = format!("attention of {rows} on {positions} that match, widths {widths:?}, causal={causal}");
    Case::new(name, size, Sums, move |stage| {
        let mut query = vec![0.0f32; rows * heads * key_width];
        query.chunks_mut(key_width).enumerate().for_each(|(index, query)| query[key_width - 1 - index * 3 % 5] = 32.0);
        let mut keys = random_values(positions * key_width, 127.0, stage.next_seed());
        for (position, key) in keys.chunks_mut(key_width).enumerate() {
            key.iter_mut().for_each(|value| *value = value.round());
            key[key_width - 5..].fill(0.0);
            key[key_width - 1 - position % if position < 100 { 4 } else { 5 }] = 16.0;
        }
        let keys = stage.words(key_width, bytemuck::cast_slice(&keys))?;
        Ok(Attention {
            query: stage.words(heads * key_width, bytemuck::cast_slice(&query))?,
            keys,
            values: keys,
            heads,
            key_heads: 1,
            scale: 0.25,
            causal,
            output: stage.output(rows, heads * value_width)?,
        })
    })
}

/// Two of three channels have a `bias` that makes them forget at once, or hardly at all.
fn uneven_decays([rows, width]: [usize; 2], floor: Option<f32>, bias: f32, size: Size) -> Case {
    Case::new(format!("delta_rule [{rows}, 2, {width}] {floor:?} with biases of {bias}"), size, Sums, move |stage| {
        let value = stage.updated(rows, 2 * width, 2.0)?;
        let biases: Vec<f32> = (0..2 * width).map(|channel| if channel % 3 == 0 { -4.0 } else { bias }).collect();
        let decay_bias = stage.words(2 * width, bytemuck::cast_slice(&biases))?;
        Ok(DeltaRule { decay_bias, ..delta_rule(stage, value, 2, floor)? })
    })
}
