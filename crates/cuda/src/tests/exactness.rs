//! The references' very bits, where the table cannot see them: signed zeros, subnormals, infinities and NaN, and
//! contexts too long for it.

use dipper_ops::Arithmetic::Exact;
use dipper_ops::operations::*;
use dipper_ops::{Backend, Format, Matrix, Operation, Reference, Tensor, Weights, random_values};

use super::{bits, filled, open, random};

/// Turns a random value within ±1, and its index, into an awkward one.
type Palette = fn(f32, usize) -> f32;

const PALETTES: [(&str, Palette); 5] = [
    ("zeros", |value, _| 0f32.copysign(value)),
    ("products that underflow to −0", |value, _| -1e-30 * value.abs()),
    ("subnormals", |value, index| if index % 3 == 0 { value } else { value * 1e-38 }),
    ("large values", |value, index| value * [1.0, 30.0, 200.0, 1e4, 1e19][index % 5]),
    ("some that are not finite", |value, index| match index % 499 {
        70 => f32::INFINITY.copysign(value),
        300 => f32::NAN,
        _ => value,
    }),
];

/// Makes tensors and weights from a palette, and remembers the tensors.
struct Awkward<'a> {
    backend: &'a mut dyn Backend,
    palette: Palette,
    tensors: Vec<Tensor>,
}

impl Awkward<'_> {
    fn tensor(&mut self, rows: usize, width: usize) -> Tensor {
        let values = random_values(rows * width, 1.0, self.tensors.len() as u64).into_iter().enumerate();
        let values: Vec<f32> = values.map(|(index, value)| (self.palette)(value, index)).collect();
        self.tensors.push(filled(self.backend, rows, width, &values));
        self.tensors[self.tensors.len() - 1]
    }

    /// F32 weights are tiny, and MXFP4's scales take every value, those for zero and infinity too.
    fn weights(&mut self, format: Format, rows: usize, columns: usize) -> Weights {
        let matrix = Matrix::build(format, rows, columns, |codes, scales| match format {
            Format::F32 => bytemuck::cast_slice_mut(codes).fill(1e-20f32),
            _ => {
                codes.iter_mut().enumerate().for_each(|(index, code)| *code = (index * 37) as u8);
                scales.iter_mut().enumerate().for_each(|(index, scale)| *scale = index as u8);
            }
        });
        self.backend.load(&[matrix.unwrap()]).unwrap()
    }
}

/// Every tensor of the operation must end with the reference's bits, for every palette.
fn assert_same_bits<Arguments: Into<Operation>>(cuda: &mut dyn Backend, build: impl Fn(&mut Awkward) -> Arguments) {
    for (label, palette) in PALETTES {
        let run = |backend: &mut dyn Backend| {
            let mut awkward = Awkward { backend, palette, tensors: Vec::new() };
            let operation = build(&mut awkward).into();
            awkward.backend.run(&operation).unwrap();
            (operation, Vec::from_iter(awkward.tensors.iter().flat_map(|tensor| bits(awkward.backend, *tensor))))
        };
        let ((operation, expected), (_, actual)) = (run(&mut Reference::default()), run(cuda));
        let difference = expected.iter().zip(&actual).enumerate().find(|(_, (expected, actual))| expected != actual);
        assert!(difference.is_none(), "{label}: {difference:x?} in {operation:?}");
    }
}

#[test]
#[ignore = "needs a CUDA device"]
fn awkward_values_keep_their_bits_in_products() {
    let cuda = &mut open(Exact, None);
    for (format, columns) in [(Format::F32, 45), (Format::Mxfp4, 32)] {
        for tokens in [1, 5, 20] {
            assert_same_bits(cuda, |make| {
                Linear::new(make.tensor(tokens, columns), make.weights(format, 256, columns), make.tensor(tokens, 256))
            });
        }
    }
}

#[test]
#[ignore = "needs a CUDA device"]
fn awkward_values_keep_their_bits_along_rows() {
    let cuda = &mut open(Exact, None);
    let (rows, width, epsilon) = (9, 150, 1e-5);
    for function in [Function::Silu, Function::Gelu, Function::GeluTanh] {
        assert_same_bits(cuda, |make| Activate { function, target: make.tensor(rows, width) });
    }
    let activation = Activation::Situ { gate_cap: 4.0, up_cap: 25.0 };
    assert_same_bits(cuda, |make| Glu { gate: make.tensor(rows, width), up: make.tensor(rows, width), activation });
    assert_same_bits(cuda, |make| {
        let [input, output] = [(); 2].map(|()| make.tensor(rows, width));
        Norm { input, weight: make.tensor(1, 60), epsilon, output }
    });
    assert_same_bits(cuda, |make| {
        let [input, output] = [(); 2].map(|()| make.tensor(rows, 60));
        let norm = Normalisation { weight: make.tensor(1, 60), bias: Some(make.tensor(1, 60)), epsilon };
        ModulatedNorm { input, norm, modulation: None, output }
    });
    assert_same_bits(cuda, |make| {
        let [input, output] = [(); 2].map(|()| make.tensor(rows, width));
        let (norm, angles) = (Some(HeadNorm { weight: None, epsilon }), Some(make.tensor(rows, 20)));
        Heads { input, first: 0, stride: 30, heads: 5, norm, angles, output }
    });
    for blocks in [2, ResidualMix::MOST_SAVED] {
        assert_same_bits(cuda, |make| {
            let [saved, running, norm, projection, output] =
                [blocks * rows, rows, 1, 1, rows].map(|rows| make.tensor(rows, 40));
            ResidualMix { saved, running, norm, projection, epsilon, output }
        });
    }
    assert_same_bits(cuda, |make| Combine {
        results: make.tensor(3 * rows, width),
        weights: make.tensor(rows, 3),
        output: make.tensor(rows, width),
    });
    for scoring in [Scoring::Sigmoid, Scoring::Softmax] {
        assert_same_bits(cuda, |make| {
            let (logits, bias) = (make.tensor(rows, width), Some(make.tensor(1, width)));
            let [choices, weights] = [(); 2].map(|()| make.tensor(rows, 6));
            Route { logits, scoring, bias, groups: None, renormalise: true, scale: 2.5, choices, weights }
        });
    }
}

#[test]
#[ignore = "needs a CUDA device"]
fn awkward_values_keep_their_bits_across_rows() {
    let cuda = &mut open(Exact, None);
    // Some rows must not see the last block, nor the values in it that are not finite.
    for (rows, positions, heads) in [(30, 40, 1), (20, 265, 2), (20, 265, 144)] {
        assert_same_bits(cuda, |make| {
            let [query, keys, values, output] =
                [rows, positions, positions, rows].map(|rows| make.tensor(rows, 3 * heads));
            Attention { query, keys, values, heads, key_heads: heads, scale: 0.4, causal: true, output }
        });
    }
    // The state of the wider head does not fit in registers.
    for (width, decay_floor) in [(20, None), (20, Some(-5.0)), (130, None)] {
        assert_same_bits(cuda, |make| {
            let [query, key, value, decay_input, decay_bias] =
                [18, 18, 18, 18, 1].map(|rows| make.tensor(rows, 2 * width));
            let (log_rate, strength, state) = (make.tensor(1, 2), make.tensor(18, 2), make.tensor(2 * width, width));
            DeltaRule { query, key, value, decay_input, decay_bias, log_rate, decay_floor, strength, state }
        });
    }
    assert_same_bits(cuda, |make| Convolve {
        taps: make.tensor(33, 4),
        history: make.tensor(3, 33),
        target: make.tensor(130, 33),
    });
    assert_same_bits(cuda, |make| {
        let [input, output, weight, bias] = [40, 40, 1, 1].map(|rows| make.tensor(rows, 12));
        GroupNorm { input, frames: 2, groups: 3, weight, bias, epsilon: 1e-6, output }
    });
    assert_same_bits(cuda, |make| {
        let [input, output, frequencies, amplitudes] = [81, 81, 1, 1].map(|rows| make.tensor(rows, 5));
        Snake { input, frequencies, amplitudes, filters: Some([(); 2].map(|()| make.tensor(1, Snake::TAPS))), output }
    });
}

/// Kimi K3's MLA. Between them, the calls take all blocks at once, take them in passes through the workspace, and take
/// them one after another.
#[test]
#[ignore = "needs a CUDA device"]
fn real_attention_on_a_long_context_does_not_depend_on_the_rows_in_a_call() {
    let (rows, positions, heads, [key_width, value_width]) = (64, 109_000, 96, [576, 512]);
    let attend = |backend: &mut dyn Backend, [query, keys, output]: [Tensor; 3]| {
        let heads = query.width() / key_width;
        let attention = Attention { query, keys, values: keys, heads, key_heads: 1, scale: 0.5, causal: true, output };
        backend.record(attention).unwrap();
    };
    let cuda = &mut open(Exact, None);
    let (query, cache) = (random(cuda, rows, heads * key_width, 1), random(cuda, positions, key_width, 2));
    let [whole, divided] = [&[0, rows][..], &[0, 1, 9, 40, rows]].map(|cuts| {
        let output = cuda.allocate(rows, heads * value_width).unwrap();
        for cut in cuts.windows(2) {
            let keys = cache.slice(0..positions - rows + cut[1]);
            attend(cuda, [query.slice(cut[0]..cut[1]), keys, output.slice(cut[0]..cut[1])]);
        }
        bits(cuda, output)
    });
    assert!(whole == divided);

    let reference = &mut Reference::default();
    let (query, keys) = (random(reference, 1, key_width, 1), random(reference, positions - rows + 1, key_width, 2));
    let output = reference.allocate(1, value_width).unwrap();
    attend(reference, [query, keys, output]);
    assert_eq!(whole[..value_width], bits(reference, output));
}
