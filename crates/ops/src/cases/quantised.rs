//! Cases of the two operations in 8 bits. Integers must give the reference's very bits on every device.

use super::Rounding::{self, Fp8Sums, Nothing};
use super::Size::{Real, Small};
use super::blocks::OUTLIER;
use super::{Case, ROW_COUNTS, Size, Stage};
use crate::eight_bit::quantise_row;
use crate::operations::{Epilogue, FeedForward, Quantise, QuantisedLinear};
use crate::{Format, Matrix, Result, Tensor, random_values};

const SPAN: usize = FeedForward::INTEGER_SPAN;

pub(super) fn add(cases: &mut Vec<Case>) {
    for format in Format::EIGHT_BIT {
        let whole = |columns: usize| columns.next_multiple_of(format.column_step());
        let span = |columns: usize, span: usize| if format == Format::Fp8Rows { columns } else { columns.min(span) };
        for (inputs, columns, longest, size) in [
            (1, 4, SPAN, Small),
            (7, 24, SPAN, Small),
            (33, 528, 256, Small),
            (9, 2308, SPAN, Small),
            (3, 20_000, usize::MAX, Small),
            (1920, 5376, usize::MAX, Real),
            (1920, 14_336, SPAN, Real),
        ] {
            cases.push(quantise(format, [inputs, whole(columns)], span(whole(columns), longest), size));
        }
        cases.push(unusual_rows(format));
        let mut add = |[inputs, rows, columns]: [usize; 3], longest: usize, epilogue, size| {
            cases.push(linear(format, [inputs, rows, whole(columns)], span(whole(columns), longest), epilogue, size));
        };
        // The rotated format has the same product as the plain one.
        if format != Format::Int8Rotated {
            ROW_COUNTS.into_iter().for_each(|inputs| add([inputs, 48, 64], SPAN, Epilogue::Store, Small));
            add([1, 1, 4], SPAN, Epilogue::Store, Small);
            add([37, 70, 24], SPAN, Epilogue::Accumulate, Small);
            add([130, 144, 272], SPAN, Epilogue::Scale(0.3), Small);
            add([290, 264, 128], SPAN, Epilogue::Store, Small);
            add([13, 37, 2308], SPAN, Epilogue::Store, Small);
            add([136, 80, 2304], SPAN, Epilogue::Accumulate, Small);
            add([256, 21_504, 5376], usize::MAX, Epilogue::Store, Real);
            add([256, 5376, 14_336], SPAN, Epilogue::Store, Real);
        }
        add([35, 32, 768], 256, Epilogue::Store, Small);
    }
    cases.push(extreme_codes());
}

/// Rows of sizes from 2⁻²⁰ to 2²⁰, each with an outlier in a column of its own.
fn activations(stage: &mut Stage, [inputs, columns]: [usize; 2]) -> Vec<f32> {
    let mut values = random_values(inputs * columns, 1.0, stage.next_seed());
    for (index, row) in values.chunks_mut(columns).enumerate() {
        row[(index * 131 + columns - 1) % columns] *= if index % 4 == 3 { OUTLIER } else { 3.0 };
        row.iter_mut().for_each(|value| *value *= 2f32.powi(index as i32 % 5 * 10 - 20));
    }
    values
}

fn tensor(stage: &mut Stage, width: usize, values: &[f32]) -> Result<Tensor> {
    stage.words(width, bytemuck::cast_slice(values))
}

fn rounded(stage: &mut Stage, format: Format, columns: usize, span: usize, values: &[f32]) -> Result<Quantise> {
    let inputs = values.len() / columns;
    Ok(Quantise {
        input: tensor(stage, columns, values)?,
        format,
        span,
        codes: stage.output_ids(inputs, columns / 4)?,
        scales: stage.output_ids(inputs, columns.div_ceil(span))?,
    })
}

fn quantise(format: Format, shape: [usize; 2], span: usize, size: Size) -> Case {
    let name = format!("quantise {format:?} {shape:?} in spans of {span}");
    let case = Case::new(name, size, Nothing, move |stage| {
        let values = activations(stage, shape);
        rounded(stage, format, shape[1], span, &values)
    });
    case.with_weights(format)
}

fn unusual_rows(format: Format) -> Case {
    const COLUMNS: usize = 256;
    let name = format!("quantise {format:?} of zeros, ties, NaN and infinity");
    let case = Case::new(name, Small, Nothing, move |stage| {
        let with = |value: f32| std::array::from_fn(|column| if column == 77 { value } else { column as f32 });
        let rows: [[f32; COLUMNS]; 8] = [
            [0.0; COLUMNS],
            [1e-35; COLUMNS],
            std::array::from_fn(|column| (column as f32 - 254.0) / 2.0),
            // From the largest E4M3 value down through its subnormal ones.
            std::array::from_fn(|column| (448 - column as i32 % 16 * 8) as f32 / (1 << (column / 12)) as f32),
            with(f32::NAN),
            with(f32::NEG_INFINITY),
            with(-1e36),
            with(1.0),
        ];
        rounded(stage, format, COLUMNS, COLUMNS, rows.as_flattened())
    });
    case.with_weights(format)
}

fn linear(format: Format, [inputs, rows, columns]: [usize; 3], span: usize, epilogue: Epilogue, size: Size) -> Case {
    let name = format!("quantised_linear {format:?} {inputs} by [{rows}, {columns}] in spans of {span}, {epilogue:?}");
    let rounding: Rounding = if format == Format::Fp8Rows { Fp8Sums } else { Nothing };
    let case = Case::new(name, size, rounding, move |stage| {
        let spans = columns.div_ceil(span);
        let (mut codes, mut scales) = (vec![0u32; inputs * columns / 4], vec![0.0; inputs * spans]);
        let rooms = bytemuck::cast_slice_mut(&mut codes).chunks_mut(columns).zip(scales.chunks_mut(spans));
        for (row, (codes, scales)) in activations(stage, [inputs, columns]).chunks_mut(columns).zip(rooms) {
            quantise_row(format, span, row, codes, scales);
        }
        Ok(QuantisedLinear {
            codes: stage.words(columns / 4, &codes)?,
            scales: tensor(stage, spans, &scales)?,
            span,
            weights: stage.weights(format, 1, rows, columns)?,
            epilogue,
            output: match epilogue {
                Epilogue::Accumulate => stage.updated(inputs, rows, 1.0)?,
                _ => stage.output_by_row(inputs, rows)?,
            },
        })
    });
    case.with_weights(format)
}

/// Sums that overflow 16 bits in pairs, and have more bits than an `f32`.
fn extreme_codes() -> Case {
    let (format, [inputs, rows, columns]) = (Format::Int8Rows, [18, 16, 4112]);
    let case = Case::new(format!("quantised_linear {format:?} of extreme codes"), Small, Nothing, move |stage| {
        let matrix = Matrix::build(format, rows, columns, |codes, scales| {
            for (row, codes) in codes.chunks_mut(columns).enumerate() {
                codes[row..].fill([0x80, 0x7f, 0x81][row % 3]);
            }
            scales.as_chunks_mut().0.fill(0.3f32.to_le_bytes());
        })?;
        let codes: Vec<u32> =
            (0..inputs).flat_map(|row| vec![[0x7f7f_7f7f, 0x8181_8181][row % 2]; columns / 4]).collect();
        Ok(QuantisedLinear {
            codes: stage.words(columns / 4, &codes)?,
            scales: stage.input(inputs, 1, 1.0)?,
            span: columns,
            weights: stage.load(&[matrix])?,
            epilogue: Epilogue::Store,
            output: stage.output(inputs, rows)?,
        })
    });
    case.with_weights(format)
}
