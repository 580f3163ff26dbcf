//! Cases of the operations that read matrices.

use super::Size::{Huge, Real, Small};
use super::rowwise::SITU;
use super::{Case, ROW_COUNTS, Rounding, Size};
use crate::operations::{Activation, Embed, Epilogue, Experts, GatedLinear, HeadLinear, Linear};
use crate::{Format, Matrix};

pub(super) fn add(cases: &mut Vec<Case>) {
    for format in Format::ALL {
        // Formats without groups also get an odd number of columns.
        let ragged = if format.is_grouped() { 96 } else { 77 };
        let mut new = Vec::new();
        for (index, tokens) in ROW_COUNTS.into_iter().enumerate() {
            let epilogue = [Epilogue::Store, Epilogue::Accumulate, Epilogue::Scale(0.3)][index % 3];
            new.push(linear(format, [tokens, 37, ragged], epilogue, Small));
            new.push(linear(format, [tokens, 80, 288], epilogue, Small));
            new.push(experts(format, [tokens, 3, 5], [64, ragged], 0..5, Small));
        }
        new.extend(
            [[1, 1, 32], [2, 300, 1056], [131, 150, 160]].map(|shape| linear(format, shape, Epilogue::Store, Small)),
        );
        // The CPU's remaining tiles, a panel in two segments, and more tokens than it takes at once.
        let edges =
            [[10, 17, 32], [11, 17, 32], [12, 17, 32], [13, 17, 2080], [264, 17, 32], [265, 70, 32], [545, 33, 32]];
        new.extend(edges.map(|shape| linear(format, shape, Epilogue::Store, Small)));
        for tokens in [1, 8, 9, 33] {
            new.push(gated_linear(format, [tokens, 45, ragged], Small));
            new.push(experts(format, [tokens, 4, 300], [32, 32], 250..300, Small));
            new.push(experts(format, [tokens, 2, 3], [ragged, 32], 1..2, Small));
        }
        new.push(experts(format, [150, 2, 3], [160, 64], 0..3, Small));
        for (tokens, offset) in [(1, 2), (1, 8), (17, 4), (17, 8)] {
            new.push(shifted_linear(format, tokens, offset));
        }
        new.push(Case::new(format!("embed {format:?}"), Small, Rounding::Elementwise, move |stage| {
            let (ids, table) = (stage.words(1, &[0, 36, 17, 17, 1])?, stage.weights(format, 1, 37, ragged)?);
            Ok(Embed { ids, table, scale: 12.0, output: stage.output(5, ragged)? })
        }));

        // Granite's shapes, then Kimi K3's.
        new.extend([[1, 1024, 1024], [128, 1024, 1024]].map(|shape| linear(format, shape, Epilogue::Store, Real)));
        if format == Format::Mxfp4 {
            new.push(experts(format, [1, 16, 16], [3584, 3072], 0..16, Real));
            new.push(experts(format, [16, 1, 1], [3584, 3072], 0..1, Real));
        } else if format != Format::F32 {
            new.extend([1, 64].map(|tokens| experts(format, [tokens, 8, 32], [1024, 512], 0..32, Real)));
            new.extend([[1, 12288, 7168], [1, 7168, 12288]].map(|shape| linear(format, shape, Epilogue::Store, Real)));
            new.push(gated_linear(format, [1, 6144, 7168], Real));
        }
        cases.extend(new.into_iter().map(|case| case.with_weights(format)));
    }
    add_head_linears(cases);
    cases.push(huge_linear());
}

pub(super) fn linear(format: Format, [tokens, rows, columns]: [usize; 3], epilogue: Epilogue, size: Size) -> Case {
    let name = format!("linear {format:?} {tokens} x [{rows}, {columns}] {epilogue:?}");
    Case::new(name, size, Rounding::Sums, move |stage| {
        let (input, weights) = (stage.input_on_grid(tokens, columns)?, stage.weights(format, 1, rows, columns)?);
        let accumulates = epilogue == Epilogue::Accumulate;
        let output = if accumulates { stage.updated(tokens, rows, 1.0)? } else { stage.output(tokens, rows)? };
        Ok(Linear { input, weights, epilogue, output })
    })
}

/// Arbitrary inputs of a size that FP16 cannot hold, and weights that are not aligned.
pub(super) fn shifted_linear(format: Format, tokens: usize, offset: usize) -> Case {
    let name = format!("linear {format:?} {tokens} x [200, 192] at byte {offset}");
    Case::new(name, Small, Rounding::of_product(format), move |stage| {
        let (input, weights) = (stage.input(tokens, 192, 400_000.0)?, stage.shifted_weights(format, 200, 192, offset)?);
        Ok(Linear::new(input, weights, stage.output(tokens, 200)?))
    })
}

/// More than 2³¹ weights in more than 2³² bytes. All but the last rows are untouched zeros, which take no memory.
fn huge_linear() -> Case {
    let (rows, columns) = (262_200, 8192);
    Case::new(format!("linear Bf16 1 x [{rows}, {columns}]"), Huge, Rounding::Sums, move |stage| {
        let last = Matrix::random(Format::Bf16, 100, columns, stage.next_seed())?;
        let matrix = Matrix::build(Format::Bf16, rows, columns, |codes, _| {
            let start = codes.len() - last.codes().len();
            codes[start..].copy_from_slice(last.codes());
        })?;
        Ok(Linear::new(stage.input(1, columns, 1.0)?, stage.load(&[matrix])?, stage.output(1, rows)?))
    })
}

pub(super) fn gated_linear(format: Format, [tokens, rows, columns]: [usize; 3], size: Size) -> Case {
    Case::new(format!("gated_linear {format:?} {tokens} x [{rows}, {columns}]"), size, Rounding::Sums, move |stage| {
        Ok(GatedLinear {
            input: stage.input_on_grid(tokens, columns)?,
            gate: stage.weights(format, 1, rows, columns)?,
            // A checkpoint may mix formats.
            up: stage.weights(if tokens == 8 { Format::Bf16 } else { format }, 1, rows, columns)?,
            activation: if tokens == 9 { Activation::Silu } else { SITU },
            scratch: stage.scratch(tokens, rows)?,
            output: stage.output(tokens, rows)?,
        })
    })
}

pub(super) fn experts(
    format: Format,
    [tokens, chosen, experts]: [usize; 3],
    [width, inner]: [usize; 2],
    held: std::ops::Range<usize>,
    size: Size,
) -> Case {
    let name = format!("experts {format:?} {tokens} x {chosen} of {experts}, {held:?} held, [{inner}, {width}]");
    Case::new(name, size, Rounding::of_product(format), move |stage| {
        let mut random = fastrand::Rng::with_seed(stage.next_seed());
        let mut ids: Vec<u32> = (0..experts as u32).collect();
        let choices = (0..tokens).flat_map(|_| {
            random.shuffle(&mut ids);
            ids[..chosen].to_vec()
        });
        let choices: Vec<u32> = choices.collect();
        Ok(Experts {
            input: stage.input(tokens, width, 3.0)?,
            choices: stage.words(chosen, &choices)?,
            first: held.start,
            gate: stage.weights(format, held.len(), inner, width)?,
            up: stage.weights(format, held.len(), inner, width)?,
            down: stage.weights(if tokens == 7 { Format::Bf16 } else { format }, held.len(), width, inner)?,
            activation: if format == Format::Mxfp4 { SITU } else { Activation::Silu },
            scratch: stage.scratch(tokens * chosen, inner)?,
            output: stage.updated(tokens * chosen, width, 0.1)?,
        })
    })
}

fn add_head_linears(cases: &mut Vec<Case>) {
    let small = ROW_COUNTS.map(|tokens| ([tokens, 3, 40, 32, 16], Small));
    let ragged = [([2, 2, 19, 45, 0], Small), ([17, 1, 33, 7, 3], Small)];
    let real = [([1, 96, 512, 128, 64], Real), ([1, 96, 128, 512, 0], Real)];
    for (shape, size) in small.into_iter().chain(ragged).chain(real) {
        cases.push(head_linear(shape, if shape[0] % 5 == 2 { Format::F32 } else { Format::Bf16 }, size));
    }
}

pub(super) fn head_linear([tokens, heads, rows, columns, carried]: [usize; 5], format: Format, size: Size) -> Case {
    let name = format!("head_linear {format:?} {tokens} x [{heads}, {rows}, {columns}] + {carried}");
    Case::new(name, size, Rounding::Sums, move |stage| {
        Ok(HeadLinear {
            input: stage.input(tokens, heads * (columns + carried), 1.0)?,
            weights: stage.weights(format, heads, rows, columns)?,
            output: stage.output(tokens, heads * (rows + carried))?,
        })
    })
}
