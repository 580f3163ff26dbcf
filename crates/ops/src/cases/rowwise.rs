//! Cases of the operations that treat each row on its own and read no matrix.

use super::Rounding::{Elementwise, Sums};
use super::Size::{Real, Small};
use super::{Case, Stage};
use crate::operations::{
    Activation, Add, Clamp, Clear, Combine, Duplicate, Gate, Glu, Groups, Norm, ResidualMix, Rotate, Route, Scoring,
};

pub(super) const SITU: Activation = Activation::Situ { gate_cap: 4.0, up_cap: 25.0 };

pub(super) fn add(cases: &mut Vec<Case>) {
    // CUDA loads four values at once where the width allows, and keeps up to 8,192 of a row in registers.
    let small =
        [(1, 1), (3, 37), (65, 1030), (32, 68), (33, 1044), (1, 8196)].map(|(rows, width)| (rows, width, Small));
    for (rows, width, size) in small.into_iter().chain([(1, 7168, Real), (512, 7168, Real)]) {
        let name = |operation: &str| format!("{operation} [{rows}, {width}]");
        let input = move |stage: &mut Stage, limit| stage.input(rows, width, limit);
        let updated = move |stage: &mut Stage, limit| stage.updated(rows, width, limit);
        cases.push(Case::new(name("add"), size, Elementwise, move |stage| {
            Ok(Add { input: input(stage, 1.0)?, scale: 0.22, target: updated(stage, 1.0)? })
        }));
        cases
            .push(Case::new(name("clear"), size, Elementwise, move |stage| Ok(Clear { target: updated(stage, 1.0)? })));
        cases.push(Case::new(name("clamp"), size, Elementwise, move |stage| {
            Ok(Clamp { limit: 0.6, target: updated(stage, 1.0)? })
        }));
        cases.push(Case::new(name("duplicate"), size, Elementwise, move |stage| {
            Ok(Duplicate { input: input(stage, 1.0)?, output: stage.output(rows, width)? })
        }));
        cases.push(Case::new(name("gate"), size, Elementwise, move |stage| {
            Ok(Gate { gate: input(stage, 12.0)?, target: updated(stage, 1.0)? })
        }));
        for (label, activation, limit) in [
            ("silu", Activation::Silu, 6.0),
            ("situ", SITU, 6.0),
            ("wide situ", SITU, 200.0),
            ("gelu", Activation::GeluTanh, 6.0),
        ] {
            cases.push(Case::new(name(&format!("glu {label}")), size, Elementwise, move |stage| {
                Ok(Glu { gate: updated(stage, limit)?, up: input(stage, 5.0 * limit)?, activation })
            }));
        }
        for normalised in [width, width.div_ceil(3)] {
            cases.push(Case::new(name(&format!("norm of {normalised} in")), size, Elementwise, move |stage| {
                let (input, weight) = (input(stage, 0.02)?, stage.input(1, normalised, 2.0)?);
                Ok(Norm { input, weight, epsilon: 1e-5, output: stage.output(rows, width)? })
            }));
        }
        for blocks in [1, 8] {
            cases.push(Case::new(name(&format!("residual_mix of {blocks} and")), size, Sums, move |stage| {
                Ok(ResidualMix {
                    saved: stage.input(blocks * rows, width, 0.5)?,
                    running: input(stage, 0.1)?,
                    norm: stage.input(1, width, 2.0)?,
                    projection: stage.input(1, width, 2.0 / (width as f32).sqrt())?,
                    epsilon: 1e-5,
                    output: stage.output(rows, width)?,
                })
            }));
        }
        cases.push(Case::new(name("combine 7 into"), size, Elementwise, move |stage| {
            let (results, weights) = (stage.input(rows * 7, width, 1.0)?, stage.input(rows, 7, 1.0)?);
            Ok(Combine { results, weights, output: stage.output(rows, width)? })
        }));
    }

    for (rows, heads, width) in [(1, 1, 2), (5, 3, 22), (33, 16, 64)] {
        cases.push(Case::new(format!("rotate [{rows}, {heads}, {width}]"), Small, Elementwise, move |stage| {
            Ok(Rotate::whole(stage.input(rows, width, 1.0)?, stage.updated(rows, heads * width, 1.0)?))
        }));
    }
    for (rows, heads, head_width, first, turned) in [(5, 3, 23, 7, 10), (3, 2, 32, 0, 8), (9, 5, 256, 192, 64)] {
        for interleaved in [false, true] {
            let name =
                format!("rotate {turned} from {first} interleaved={interleaved} [{rows}, {heads}, {head_width}]");
            cases.push(Case::new(name, Small, Elementwise, move |stage| {
                let (angles, target) = (stage.input(rows, turned, 1.0)?, stage.updated(rows, heads * head_width, 1.0)?);
                Ok(Rotate { angles, head_width, first, interleaved, target })
            }));
        }
    }
    add_routes(cases);
}

fn add_routes(cases: &mut Vec<Case>) {
    // A limit of 0 makes every expert tie.
    let shapes =
        [(1, 1, 1, 3.0), (5, 12, 4, 3.0), (2, 300, 5, 0.0), (33, 32, 8, 3.0), (3, 5, 5, 3.0), (1, 896, 16, 3.0)];
    // More chosen than a warp has lanes, on both sides of CUDA's threshold of rows.
    for (rows, experts, chosen, limit) in shapes.into_iter().chain([(64, 130, 33, 3.0), (65, 130, 32, 3.0)]) {
        for (scoring, renormalise) in [(Scoring::Sigmoid, true), (Scoring::Softmax, true), (Scoring::Softmax, false)] {
            let name = format!("route {scoring:?} renormalise={renormalise} {chosen} of [{rows}, {experts}]");
            cases.push(Case::new(name, if experts == 896 { Real } else { Small }, Elementwise, move |stage| {
                Ok(Route {
                    logits: stage.input(rows, experts, limit)?,
                    scoring,
                    bias: (scoring == Scoring::Sigmoid).then(|| stage.input(1, experts, limit / 10.0)).transpose()?,
                    groups: None,
                    renormalise,
                    scale: 2.446,
                    choices: stage.output_ids(rows, chosen)?,
                    weights: stage.output(rows, chosen)?,
                })
            }));
        }
    }
    // The kept groups hold just enough experts, many more, or all of them.
    for (rows, experts, chosen, count, kept, limit) in [
        (7, 12, 6, 4, 2, 3.0),
        (3, 256, 8, 8, 4, 3.0),
        (2, 300, 5, 60, 3, 0.0),
        (65, 128, 3, 64, 2, 3.0),
        (2, 6, 2, 3, 3, 3.0),
    ] {
        let name = format!("route {chosen} of [{rows}, {experts}] in {kept} of {count} groups");
        cases.push(Case::new(name, Small, Elementwise, move |stage| {
            Ok(Route {
                logits: stage.input(rows, experts, limit)?,
                scoring: Scoring::Sigmoid,
                bias: Some(stage.input(1, experts, limit)?),
                groups: Some(Groups { count, kept }),
                renormalise: true,
                scale: 2.5,
                choices: stage.output_ids(rows, chosen)?,
                weights: stage.output(rows, chosen)?,
            })
        }));
    }
    for (label, groups) in [("", None), (" in groups", Some(Groups { count: 7, kept: 2 }))] {
        cases.push(Case::new(format!("route from NaN{label}"), Small, Elementwise, move |stage| {
            Ok(Route {
                logits: stage.scratch(2, 70)?,
                scoring: Scoring::Sigmoid,
                bias: None,
                groups,
                renormalise: true,
                scale: 1.0,
                choices: stage.output_ids(2, 3)?,
                weights: stage.scratch(2, 3)?,
            })
        }));
    }
}
