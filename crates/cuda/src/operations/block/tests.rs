//! Each fusion in 8 bits beside the parts that it stands for, on the same codes, within the bound that it states.

use dipper_ops::math::to_bf16;
use dipper_ops::operations::{
    Branch, Expansion, FeedForward, Gates, HeadNorm, Modulation, Normalisation, Projection, Qkv, Quantise,
    QuantisedScratch, SelfAttention,
};
use dipper_ops::{Arithmetic, Backend, Format, Matrix, Operation, Tensor, random_values};

use super::{branch, fused};
use crate::Cuda;
use crate::blas::Operand;
use crate::operations::flash::{self, HeadRows};
use crate::operations::product::Input;
use crate::tests::{filled, open, random};

const ROWS: usize = 21;
const WIDTH: usize = 256;
/// Two spans, of which the second is short.
const INNER: usize = 1280;
const HEAD_WIDTH: usize = 128;
const ENTRIES: usize = 3;
/// What one rounding may change a value by, in BF16 and in f32.
const BF16_ROUNDING: f32 = 1.0 / 256.0;
const F32_ROUNDING: f32 = f32::EPSILON / 2.0;

fn projection(cuda: &mut Cuda, format: Format, rows: usize, columns: usize, seed: u64) -> Projection {
    let weights = cuda.load(&[Matrix::random(format, rows, columns, seed).unwrap()]).unwrap();
    Projection { weights, bias: Some(random(cuda, 1, rows, seed)) }
}

fn branch_of(cuda: &mut Cuda, format: Format, inner: usize) -> Branch {
    let choices = cuda.allocate(ROWS, 1).unwrap();
    cuda.write_words(choices, &std::array::from_fn::<_, ROWS, _>(|row| (row % ENTRIES) as u32)).unwrap();
    let [shifts, scales, table] = [1, 2, 3].map(|seed| random(cuda, ENTRIES, WIDTH, seed));
    let rooms = QuantisedScratch::shapes(ROWS, INNER).map(|[rows, width]| cuda.allocate(rows, width).unwrap());
    Branch {
        hidden: random(cuda, ROWS, WIDTH, 4),
        norm: Normalisation { weight: random(cuda, 1, WIDTH, 5), bias: None, epsilon: 1e-5 },
        modulation: Some(Modulation { choices, shifts, scales }),
        output: projection(cuda, format, WIDTH, inner, 6),
        gates: Some(Gates { table, choices: Some(choices) }),
        scratch: cuda.allocate(ROWS, WIDTH).unwrap(),
        quantised: Some(QuantisedScratch { codes: rooms[0], scales: rooms[1] }),
    }
}

fn run(cuda: &mut Cuda, parts: &[Operation]) {
    parts.iter().for_each(|part| cuda.run(part).unwrap());
}

fn quantiser(part: &Operation) -> Quantise {
    let Operation::Quantise(quantise) = part else { panic!("`{}` is no quantiser", part.name()) };
    *quantise
}

fn words(cuda: &mut Cuda, tensor: Tensor) -> Vec<u32> {
    let mut words = vec![0; tensor.size()];
    cuda.read_words(tensor, &mut words).map(|()| words).unwrap()
}

fn fetch(cuda: &mut dyn Backend, tensor: Tensor) -> Vec<f32> {
    cuda.fetch(tensor).unwrap()
}

fn fetch_bf16(cuda: &mut Cuda, tensor: Tensor) -> Vec<f32> {
    words(cuda, tensor).iter().flat_map(|pair| [pair << 16, pair & 0xffff_0000].map(f32::from_bits)).collect()
}

/// The codes and the scales of an unfused quantiser.
fn results(cuda: &mut Cuda, quantise: Quantise) -> [Vec<u32>; 2] {
    [quantise.codes, quantise.scales].map(|tensor| words(cuda, tensor))
}

/// The same of a fused one, which has left them in the `room` of rows in BF16.
fn results_in_room(cuda: &mut Cuda, room: Tensor, like: Quantise) -> [Vec<u32>; 2] {
    let (codes, scales) = (like.codes.width(), like.scales.width());
    let rows = words(cuda, room.view(ROWS, 2 * codes));
    [0..codes, codes..codes + scales]
        .map(|part| rows.chunks(2 * codes).flat_map(|row| &row[part.clone()]).copied().collect())
}

/// Each value may be off by `share` of itself, and by `roundings` in f32 of the largest.
#[track_caller]
fn assert_close(expected: &[f32], actual: &[f32], share: f32, roundings: f32) {
    let largest = expected.iter().fold(0.0f32, |most, value| most.max(value.abs()));
    assert!(largest > 0.0 && expected.len() == actual.len());
    for (index, (expected, actual)) in expected.iter().zip(actual).enumerate() {
        let bound = share * expected.abs() + roundings * F32_ROUNDING * largest;
        assert!((expected - actual).abs() <= bound, "value {index} is {actual}, not {expected}");
    }
}

/// The norm's last bits differ, so one code in a thousand may be the next one.
fn check_entering(cuda: &mut Cuda, half: &FeedForward, quantise: Quantise) {
    let [codes, scales] = results(cuda, quantise);
    branch::enter(cuda, &half.branch, 0..ROWS, quantise.format).unwrap();
    let [fused_codes, fused_scales] = results_in_room(cuda, half.branch.scratch, quantise);
    assert_close(bytemuck::cast_slice(&scales), bytemuck::cast_slice(&fused_scales), 16.0 * F32_ROUNDING, 0.0);
    let pairs = bytemuck::cast_slice::<_, i8>(&codes).iter().zip(bytemuck::cast_slice::<_, i8>(&fused_codes));
    let steps: Vec<u8> = pairs.map(|(code, fused)| code.abs_diff(*fused)).filter(|steps| *steps > 0).collect();
    assert!(steps.len() <= ROWS * WIDTH / 1000 && steps.iter().all(|steps| *steps == 1), "{steps:?}");
}

/// Quantising in place gives the same bytes. The gated update is rounded once more before it is added, and in E4M3
/// tensor cores add whole rows up, in about 14 bits.
fn check_leaving(cuda: &mut Cuda, half: &FeedForward, parts: &[Operation]) {
    let mut values = random_values(ROWS * INNER, 1.0, 9);
    values[3 * INNER + 1100] = 368_640.0;
    let rounded: Vec<u16> = values.into_iter().map(to_bf16).collect();
    let pairs: Vec<u32> = rounded.chunks(2).map(|pair| u32::from(pair[0]) | u32::from(pair[1]) << 16).collect();
    let (quantise, room) = (quantiser(&parts[0]), cuda.allocate(ROWS, INNER / 2).unwrap());
    cuda.write_words(room, &pairs).unwrap();
    let (values, before) = (fetch_bf16(cuda, room), fetch(cuda, half.branch.hidden));
    cuda.write_words(quantise.input, bytemuck::cast_slice(&values)).unwrap();
    run(cuda, parts);

    let fused = Branch { hidden: filled(cuda, ROWS, WIDTH, &before), ..half.branch };
    let result = Operand::bf16(cuda.address(room), INNER);
    branch::leave(cuda, &fused, 0..ROWS, result, half.span()).unwrap();
    assert!(results(cuda, quantise) == results_in_room(cuda, room, quantise));
    let [expected, actual] = [half.branch.hidden, fused.hidden].map(|hidden| fetch(cuda, hidden));
    for (expected, actual) in expected.chunks(WIDTH).zip(actual.chunks(WIDTH)) {
        assert_close(expected, actual, 0.0, if quantise.format == Format::Fp8Rows { 4e-3 / F32_ROUNDING } else { 4.0 });
    }
}

fn check_feed_forward(cuda: &mut Cuda, format: Format) {
    let [gate, up] = [7, 8].map(|seed| projection(cuda, format, INNER, WIDTH, seed));
    let half = FeedForward {
        branch: branch_of(cuda, format, INNER),
        expansion: Expansion::Gated { gate, up },
        scratch: [(); 2].map(|()| cuda.allocate(ROWS, INNER).unwrap()),
    };
    let parts = half.parts();
    let last_quantiser = parts.iter().rposition(|part| matches!(part, Operation::Quantise(_))).unwrap();
    let (first, last) = parts.split_at(last_quantiser);
    let quantise = quantiser(&first[1]);
    run(cuda, first);
    check_entering(cuda, &half, quantise);

    // SwiGLU's result is rounded to BF16.
    let room = cuda.allocate(ROWS, INNER / 2).unwrap();
    let input = Input::apart(cuda, quantise.codes, quantise.scales, quantise.span);
    let output = Operand::bf16(cuda.address(room), INNER);
    fused::expand(cuda, [gate, up], input, output).unwrap();
    assert_close(&fetch(cuda, half.scratch[0]), &fetch_bf16(cuda, room), BF16_ROUNDING, 16.0);
    check_leaving(cuda, &half, last);
}

/// The heads are rounded to BF16.
fn check_heads(cuda: &mut Cuda, format: Format, is_interleaved: bool) {
    let width = 2 * HEAD_WIDTH;
    let half = SelfAttention {
        branch: branch_of(cuda, format, width),
        qkv: match is_interleaved {
            true => Qkv::Interleaved(projection(cuda, format, 3 * width, WIDTH, 7)),
            false => Qkv::Apart([7, 8, 9].map(|seed| projection(cuda, format, width, WIDTH, seed))),
        },
        head_width: HEAD_WIDTH,
        head_norms: Some(
            [10, 11].map(|seed| HeadNorm { weight: Some(random(cuda, 1, HEAD_WIDTH, seed)), epsilon: 1e-5 }),
        ),
        angles: Some(random(cuda, ROWS, 96, 12)),
        causal: false,
        quantises_attention: false,
        heads: [(); 3].map(|()| cuda.allocate(ROWS, width).unwrap()),
        scratch: cuda.allocate(ROWS, 3 * width).unwrap(),
    };
    let parts = half.parts();
    run(cuda, &parts[..parts.iter().position(|part| matches!(part, Operation::Attention(_))).unwrap()]);

    let rooms = [(); 3].map(|()| cuda.allocate(ROWS, width / 2).unwrap());
    let targets =
        rooms.map(|room| HeadRows { rows: Operand::bf16(cuda.address(room), width), head_stride: HEAD_WIDTH });
    let quantise = quantiser(&parts[1]);
    let input = Input::apart(cuda, quantise.codes, quantise.scales, quantise.span);
    fused::make_heads(cuda, &half, 0..ROWS, input, targets).unwrap();
    for ((heads, room), factor) in half.heads.into_iter().zip(rooms).zip([flash::query_factor(half.scale()), 1.0, 1.0])
    {
        let expected: Vec<f32> = fetch(cuda, heads).iter().map(|value| value * factor).collect();
        assert_close(&expected, &fetch_bf16(cuda, room), BF16_ROUNDING, 16.0);
    }
}

fn check_fusions(forms: Option<u32>) {
    let mut cuda = open(Arithmetic::Fast, forms);
    for &format in cuda.device().eight_bit_formats {
        check_feed_forward(&mut cuda, format);
        [false, true].into_iter().for_each(|is_interleaved| check_heads(&mut cuda, format, is_interleaved));
    }
}

#[test]
#[ignore = "needs a CUDA device"]
fn fusions_keep_their_bounds_in_own_forms() {
    check_fusions(None);
}

#[test]
#[ignore = "needs a CUDA device"]
fn fusions_keep_their_bounds_in_portable_forms() {
    check_fusions(Some(89));
}
