//! Cases of a transformer block's two halves, and of their parts.

use super::Rounding::Elementwise;
use super::Size::{Real, Small};
use super::{Case, ROW_COUNTS, Rounding, Size, Stage};
use crate::operations::{
    Activate, AddBias, Affine, Attention, Branch, Expansion, FeedForward, Function, GatedAdd, Gates, HeadNorm, Heads,
    ModulatedNorm, Modulation, Normalisation, Projection, Qkv, QuantisedScratch, SelfAttention,
};
use crate::{Format, Result, Tensor};

/// H3's activations reach about this, which is six times what FP16 holds.
pub(super) const OUTLIER: f32 = 400_000.0;
/// The rows of a table of shifts, scales or gates.
const ENTRIES: usize = 5;

pub(super) fn add(cases: &mut Vec<Case>) {
    add_rowwise(cases);
    add_products(cases);
    add_attention(cases);
    for (label, kind) in
        [("transformer", TRANSFORMER), ("language", LANGUAGE), ("vision", VISION), ("decoder", DECODER)]
    {
        for format in [Format::F32, Format::Bf16] {
            for (rows, chunk) in [(1, 1), (70, 32), (300, 300)] {
                add_halves(cases, label, Block { rows, chunk, format, ..kind }, Small);
            }
        }
    }
    add_halves(cases, "transformer with outliers", Block { outliers: true, ..TRANSFORMER }, Small);
    // Chunks on both sides of a tile of 128 rows, and rotations of every alignment.
    let long = Block { rows: 290, chunk: 100, ..TRANSFORMER };
    for (label, block) in [
        ("transformer", long),
        ("transformer", Block { rows: 8, chunk: 8, ..TRANSFORMER }),
        ("transformer", Block { rows: 9, chunk: 9, ..TRANSFORMER }),
        ("transformer apart", Block { interleaved: false, heads: [3, 1], ..long }),
        ("decoder", Block { rows: 290, chunk: 100, ..DECODER }),
        ("decoder apart", Block { interleaved: false, ..DECODER }),
        ("language of wide heads", Block { heads: [2, 1], head_width: 128, turned: 128, ..LANGUAGE }),
        ("language turning 12", Block { turned: 12, ..LANGUAGE }),
        ("vision of an even width", Block { inner: 56, ..VISION }),
    ] {
        add_halves(cases, label, block, Small);
    }
    // An odd number of tiles each way, in more rows than a GPU takes through its weights together.
    let banded = Block { rows: 2330, chunk: 1200, width: 16, inner: 264, ..TRANSFORMER };
    cases.push(Case::new("feed_forward of 19 by 3 tiles".into(), Small, Rounding::Halves, move |stage| {
        banded.feed_forward(stage)
    }));
    add_halves(cases, "transformer", RELEASED, Real);
    add_eight_bit_halves(cases);
    for (label, block) in [
        ("transformer", TRANSFORMER),
        ("transformer in one chunk", Block { rows: 40, head_width: 16, turned: 16, ..TRANSFORMER }),
        ("transformer in F32", Block { rows: 40, chunk: 32, heads: [1, 1], format: Format::F32, ..TRANSFORMER }),
    ] {
        let name = format!("self_attention in 8-bit attention {label}");
        cases.push(Case::new(name, Small, Rounding::AttentionCodes, move |stage| {
            Ok(SelfAttention { quantises_attention: true, ..block.attention(stage)? })
        }));
    }
}

fn add_eight_bit_halves(cases: &mut Vec<Case>) {
    for format in [Format::Int8Rows, Format::Fp8Rows] {
        let block = Block { format, ..TRANSFORMER };
        for (label, block) in [
            ("transformer", Block { rows: 1, chunk: 1, ..block }),
            ("transformer", Block { rows: 290, chunk: 100, ..block }),
            ("transformer with outliers", Block { rows: 40, outliers: true, ..block }),
            ("transformer of three spans", Block { rows: 150, chunk: 150, heads: [1, 1], inner: 2080, ..block }),
            ("transformer with the first in BF16", Block { rows: 40, kept: [true, false], ..block }),
            ("transformer with the last in BF16", Block { rows: 40, kept: [false, true], ..block }),
            ("transformer apart", Block { interleaved: false, heads: [2, 1], ..block }),
            ("narrow transformer", Block { rows: 37, width: 24, head_width: 16, turned: 12, inner: 36, ..block }),
            ("language", Block { rows: 40, chunk: 32, format, ..LANGUAGE }),
            ("vision", Block { rows: 40, chunk: 32, format, ..VISION }),
            ("decoder", Block { rows: 40, chunk: 32, format, ..DECODER }),
        ] {
            add_halves(cases, label, block, Small);
        }
    }
    // An H100 cuts this into tiles of 208 outputs, which end within a run of stores.
    let wide = Block { rows: 130, chunk: 130, format: Format::Int8Rows, width: 16, inner: 66 * 208, ..VISION };
    let case = Case::new("feed_forward Int8Rows of 2 by 66 tiles".into(), Real, Rounding::Int8Codes, move |stage| {
        wide.feed_forward(stage)
    });
    cases.push(case.with_weights(wide.format));
    let rotated = Block { format: Format::Int8Rotated, width: 256, inner: 1280, ..TRANSFORMER };
    add_halves(cases, "transformer", rotated, Small);
    for format in Format::EIGHT_BIT {
        add_halves(cases, "transformer", Block { rows: 136, chunk: 136, format, ..RELEASED }, Real);
    }
}

fn choices(stage: &mut Stage, rows: usize) -> Result<Tensor> {
    stage.words(1, &(0..rows).map(|row| ((row / 3 * 2 + 1) % ENTRIES) as u32).collect::<Vec<_>>())
}

fn normalisation(stage: &mut Stage, width: usize, centred: bool) -> Result<Normalisation> {
    let bias = centred.then(|| stage.input(1, width, 1.0)).transpose()?;
    Ok(Normalisation { weight: stage.input(1, width, 2.0)?, bias, epsilon: 1e-5 })
}

fn modulation(stage: &mut Stage, rows: usize, width: usize, limit: f32) -> Result<Modulation> {
    let (shifts, scales) = (stage.input(ENTRIES, width, limit)?, stage.input(ENTRIES, width, limit)?);
    Ok(Modulation { choices: choices(stage, rows)?, shifts, scales })
}

fn gates(stage: &mut Stage, rows: usize, width: usize, chosen: bool) -> Result<Gates> {
    let table = stage.input(if chosen { ENTRIES } else { 1 }, width, 2.0)?;
    Ok(Gates { table, choices: chosen.then(|| choices(stage, rows)).transpose()? })
}

fn add_rowwise(cases: &mut Vec<Case>) {
    for (rows, width, size) in [(1, 2, Small), (7, 37, Small), (65, 1028, Small), (1920, 5376, Real)] {
        let name = |operation: &str| format!("{operation} [{rows}, {width}]");
        cases.push(Case::new(name("add_bias"), size, Elementwise, move |stage| {
            Ok(AddBias { bias: stage.input(1, width, 1.0)?, target: stage.updated(rows, width, 1.0)? })
        }));
        for function in [Function::Silu, Function::Gelu, Function::GeluTanh] {
            cases.push(Case::new(name(&format!("activate {function:?}")), size, Elementwise, move |stage| {
                Ok(Activate { function, target: stage.updated(rows, width, 6.0)? })
            }));
        }
        for chosen in [false, true] {
            cases.push(Case::new(name(&format!("gated_add chosen={chosen}")), size, Elementwise, move |stage| {
                let (input, gates) = (stage.input(rows, width, 1.0)?, gates(stage, rows, width, chosen)?);
                Ok(GatedAdd { input, gates, target: stage.updated(rows, width, 1.0)? })
            }));
        }
        for (label, centred, modulated, limit) in
            [("rms", false, false, 0.02), ("layer", true, false, 0.02), ("modulated", false, true, OUTLIER)]
        {
            cases.push(Case::new(name(&format!("modulated_norm {label}")), size, Elementwise, move |stage| {
                Ok(ModulatedNorm {
                    input: stage.input(rows, width, limit)?,
                    norm: normalisation(stage, width, centred)?,
                    modulation: modulated.then(|| modulation(stage, rows, width, 1.0)).transpose()?,
                    output: stage.output(rows, width)?,
                })
            }));
        }
    }
    let shapes = [(1, 1, 2, 2, Small), (9, 3, 22, 14, Small), (33, 2, 72, 72, Small), (1920, 56, 128, 96, Real)];
    for (rows, heads, width, turned, size) in shapes {
        for (label, part) in [("query", 0), ("key without a gain", 1), ("value", 2)] {
            let name = format!("heads {label} [{rows}, {heads}, {width}]");
            cases.push(Case::new(name, size, Elementwise, move |stage| {
                let weight = (part == 0).then(|| stage.input(1, width, 2.0)).transpose()?;
                Ok(Heads {
                    input: stage.input(rows, 3 * heads * width, if part == 0 { OUTLIER } else { 0.02 })?,
                    first: part * width,
                    stride: 3 * width,
                    heads,
                    norm: (part < 2).then_some(HeadNorm { weight, epsilon: 1e-5 }),
                    angles: (part < 2).then(|| stage.input(rows, turned, 1.0)).transpose()?,
                    output: stage.output(rows, heads * width)?,
                })
            }));
        }
    }
}

fn add_products(cases: &mut Vec<Case>) {
    let mut add = |format: Format, [inputs, rows, columns]: [usize; 3], limit: f32, size| {
        let name = format!("affine {format:?} {inputs} by [{rows}, {columns}] within {limit}");
        cases.push(Case::new(name, size, Rounding::of_product(format), move |stage| {
            Ok(Affine {
                input: stage.input(inputs, columns, limit)?,
                weights: stage.weights(format, 1, rows, columns)?,
                bias: stage.input(1, rows, limit)?,
                output: stage.output(inputs, rows)?,
            })
        }));
    };
    for format in [Format::F32, Format::Bf16] {
        ROW_COUNTS.into_iter().for_each(|inputs| add(format, [inputs, 70, 96], 1.0, Small));
        for shape in [[5, 1, 7], [130, 33, 81], [131, 260, 32], [259, 136, 200]] {
            add(format, shape, 1.0, Small);
        }
        for shape in [[3, 48, 256], [140, 144, 256]] {
            add(format, shape, OUTLIER, Small);
        }
    }
    for shape in [[33, 4, 8], [150, 200, 96], [70, 68, 128], [70, 68, 136]] {
        add(Format::F32, shape, OUTLIER, Small);
    }
    // The patch projections, the video head, and the video decoder's widest product.
    for shape in [[1792, 5376, 96], [74, 5376, 32], [1792, 96, 5376]] {
        add(Format::F32, shape, 1.0, Real);
    }
    add(Format::Bf16, [256, 8192, 2048], 1.0, Real);
}

fn add_attention(cases: &mut Vec<Case>) {
    let mut add = |[rows, positions]: [usize; 2], [heads, key_heads]: [usize; 2], width: usize, limit: f32, size| {
        let name =
            format!("attention of {rows} on all {positions}, {heads} heads on {key_heads} of {width} within {limit}");
        cases.push(Case::new(name, size, Rounding::of_attention(rows), move |stage| {
            Ok(Attention {
                query: stage.input(rows, heads * width, 2.0)?,
                keys: stage.input(positions, key_heads * width, 2.0)?,
                values: stage.input(positions, key_heads * width, limit)?,
                heads,
                key_heads,
                scale: 1.5 / (width as f32).sqrt(),
                causal: false,
                output: stage.output(rows, heads * width)?,
            })
        }));
    };
    ROW_COUNTS.into_iter().for_each(|rows| add([rows, rows + 3], [2, 2], 64, 2.0, Small));
    for width in [16, 22, 72, 128] {
        add([70, 2 * Attention::BLOCK + 40], [2, 1], width, 2.0, Small);
    }
    add([5, 5 * Attention::BLOCK + 3], [2, 2], 16, 2.0, Small);
    add([130, Attention::BLOCK + 1], [2, 2], 128, OUTLIER, Small);
    // More tiles than a GPU has multiprocessors.
    add([33, 140], [300, 3], 8, 2.0, Small);
    add([256, 1920], [56, 56], 128, 2.0, Real);
    add([256, 1797], [32, 32], 64, 2.0, Real);
}

/// A block's sizes and options.
#[derive(Clone, Copy)]
struct Block {
    rows: usize,
    chunk: usize,
    format: Format,
    /// Whether each half's first projections, and its last one, are in BF16 instead.
    kept: [bool; 2],
    width: usize,
    /// Those of the queries, and those of the keys.
    heads: [usize; 2],
    head_width: usize,
    /// The channels of a head that rotate.
    turned: usize,
    inner: usize,
    interleaved: bool,
    causal: bool,
    biased: bool,
    modulated: bool,
    /// Whether it has layer norms, a plain expansion, and neither head norms nor gates.
    classic: bool,
    outliers: bool,
}

const TRANSFORMER: Block = Block {
    rows: 140,
    chunk: 128,
    format: Format::Bf16,
    kept: [false; 2],
    width: 96,
    heads: [2, 2],
    head_width: 128,
    turned: 96,
    inner: 160,
    interleaved: true,
    causal: false,
    biased: false,
    modulated: true,
    classic: false,
    outliers: false,
};
const RELEASED: Block = Block {
    rows: 40,
    chunk: 40,
    width: 5376,
    heads: [56, 56],
    head_width: 128,
    turned: 96,
    inner: 14_336,
    ..TRANSFORMER
};
const LANGUAGE: Block = Block {
    heads: [4, 2],
    head_width: 16,
    turned: 16,
    interleaved: false,
    causal: true,
    modulated: false,
    ..TRANSFORMER
};
const VISION: Block = Block {
    heads: [2, 2],
    head_width: 72,
    turned: 72,
    inner: 52,
    causal: false,
    biased: true,
    classic: true,
    ..LANGUAGE
};
const DECODER: Block = Block { head_width: 64, turned: 48, biased: true, modulated: false, ..TRANSFORMER };

impl Block {
    fn first_projection(&self, stage: &mut Stage, rows: usize) -> Result<Projection> {
        self.projection(stage, [rows, self.width], self.kept[0])
    }

    fn projection(&self, stage: &mut Stage, [rows, columns]: [usize; 2], is_kept: bool) -> Result<Projection> {
        let format = if is_kept { Format::Bf16 } else { self.format };
        let bias = self.biased.then(|| stage.input(1, rows, 0.5)).transpose()?;
        Ok(Projection { weights: stage.weights(format, 1, rows, columns)?, bias })
    }

    fn branch(&self, stage: &mut Stage, inner: usize) -> Result<Branch> {
        let Self { rows, width, .. } = *self;
        let limit = if self.outliers { OUTLIER } else { 1.0 };
        let gated = !self.classic && !self.causal;
        Ok(Branch {
            hidden: stage.updated(rows, width, 0.1 * limit)?,
            norm: normalisation(stage, width, self.classic)?,
            modulation: self.modulated.then(|| modulation(stage, rows, width, limit)).transpose()?,
            output: self.projection(stage, [width, inner], self.kept[1])?,
            gates: gated.then(|| gates(stage, rows, width, self.modulated)).transpose()?,
            scratch: stage.scratch(self.chunk, width)?,
            quantised: self.format.is_eight_bit().then(|| self.quantised(stage, width.max(inner))).transpose()?,
        })
    }

    fn quantised(&self, stage: &mut Stage, columns: usize) -> Result<QuantisedScratch> {
        // Guard rows of this width leave the tensors aligned, as they are in a network.
        let [codes, scales] = QuantisedScratch::shapes(self.chunk, columns)
            .map(|[rows, width]| stage.scratch(rows, width.next_multiple_of(4)));
        Ok(QuantisedScratch { codes: codes?, scales: scales? })
    }

    fn attention(&self, stage: &mut Stage) -> Result<SelfAttention> {
        let [queries, keys] = self.heads.map(|heads| heads * self.head_width);
        let mut projection = |rows| self.first_projection(stage, rows);
        let qkv = match self.interleaved {
            true => Qkv::Interleaved(projection(3 * queries)?),
            false => Qkv::Apart([projection(queries)?, projection(keys)?, projection(keys)?]),
        };
        let mut head_norm = || {
            let weight = (!self.biased).then(|| stage.input(1, self.head_width, 2.0)).transpose();
            weight.map(|weight| HeadNorm { weight, epsilon: 1e-5 })
        };
        let head_norms = if self.classic { None } else { Some([head_norm()?, head_norm()?]) };
        Ok(SelfAttention {
            branch: self.branch(stage, queries)?,
            qkv,
            head_width: self.head_width,
            head_norms,
            angles: Some(stage.input(self.rows, self.turned, 1.0)?),
            causal: self.causal,
            quantises_attention: false,
            heads: [
                stage.scratch(self.rows, queries)?,
                stage.scratch(self.rows, keys)?,
                stage.scratch(self.rows, keys)?,
            ],
            scratch: stage.scratch(self.chunk, queries + 2 * keys)?,
        })
    }

    fn feed_forward(&self, stage: &mut Stage) -> Result<FeedForward> {
        let first = self.first_projection(stage, self.inner)?;
        let expansion = match self.classic {
            true => Expansion::Plain(first, Function::GeluTanh),
            false => Expansion::Gated { gate: first, up: self.first_projection(stage, self.inner)? },
        };
        let scratch = [stage.scratch(self.chunk, self.inner)?, stage.scratch(self.chunk, self.inner)?];
        Ok(FeedForward { branch: self.branch(stage, self.inner)?, expansion, scratch })
    }
}

fn add_halves(cases: &mut Vec<Case>, label: &str, block: Block, size: Size) {
    let Block { rows, chunk, format, width, .. } = block;
    let name = |operation: &str| format!("{operation} {label} {format:?} [{rows}, {width}] in chunks of {chunk}");
    let rounding = Rounding::of_product(format);
    let halves = [
        Case::new(name("self_attention"), size, rounding, move |stage| block.attention(stage)),
        Case::new(name("feed_forward"), size, rounding, move |stage| block.feed_forward(stage)),
    ];
    cases.extend(halves.map(|case| case.with_weights(format)));
}
