//! Attention in 8 bits against attention in f64, on the inputs that have spoilt it elsewhere.

use dipper_ops::Arithmetic::Fast;
use dipper_ops::{Backend, random_values};

use super::*;
use crate::tests::{filled, open};

/// The most that the output may be off by, in relative L2.
const BOUND: f64 = 6e-2;
/// The card's own kernels, and those of RTX cards.
const FORMS: [Option<u32>; 2] = [None, Some(86)];

type Row = [f32; CHANNELS];

/// Rows of nearly normal values.
fn normal(rows: usize, seed: u64) -> Vec<Row> {
    let uniform = random_values(3 * rows * CHANNELS, 1.0, seed);
    let values: Vec<f32> = uniform.chunks(3).map(|three| three.iter().sum()).collect();
    values.as_chunks().0.to_vec()
}

/// One query's output, given each position's key and value.
fn reference<'a>(query: &Row, factor: f64, positions: impl Iterator<Item = [&'a Row; 2]> + Clone) -> Vec<f64> {
    let score = |key: &Row| factor * query.iter().zip(key).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum::<f64>();
    let scores: Vec<f64> = positions.clone().map(|[key, _]| score(key)).collect();
    let largest = scores.iter().copied().fold(f64::MIN, f64::max);
    let (mut sums, mut total) = ([0.0; CHANNELS], 0.0);
    for (score, [_, value]) in scores.iter().zip(positions) {
        let share = (score - largest).exp2();
        total += share;
        sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += share * f64::from(*value));
    }
    sums.map(|sum| sum / total).to_vec()
}

/// The relative L2 error of outputs, not counting an `offset` that they share and that would hide it.
fn relative_error(expected: &[f64], actual: &[f32], offset: f64) -> f64 {
    assert_eq!(expected.len(), actual.len());
    let errors = expected.iter().zip(actual).map(|(expected, actual)| (expected - f64::from(*actual)).powi(2));
    (errors.sum::<f64>() / expected.iter().map(|expected| (expected - offset).powi(2)).sum::<f64>()).sqrt()
}

/// The inputs of one head.
struct Head {
    queries: Vec<Row>,
    keys: Vec<Row>,
    values: Vec<Row>,
    value_offset: f32,
}

impl Head {
    fn random(positions: usize) -> Self {
        Self { queries: normal(32, 0), keys: normal(positions, 1), values: normal(positions, 2), value_offset: 0.0 }
    }

    fn attend(&self, forms: Option<u32>) -> Vec<f32> {
        let backend: &mut dyn Backend = &mut open(Fast, forms);
        let [query, keys, values] = [&self.queries, &self.keys, &self.values]
            .map(|rows| filled(backend, rows.len(), CHANNELS, rows.as_flattened()));
        let (output, scale) = (backend.allocate(query.rows(), CHANNELS).unwrap(), (CHANNELS as f32).sqrt().recip());
        let attention = Attention { query, keys, values, heads: 1, key_heads: 1, scale, causal: false, output };
        backend.record(QuantisedAttention(attention)).unwrap();
        backend.fetch(output).unwrap()
    }

    /// The larger error of the two forms, which is also printed.
    fn error(&self, label: &str) -> f64 {
        let factor = query_factor((CHANNELS as f32).sqrt().recip()).into();
        let positions = self.keys.iter().zip(&self.values).map(<[&Row; 2]>::from);
        let expected: Vec<_> = self.queries.iter().flat_map(|row| reference(row, factor, positions.clone())).collect();
        let errors = FORMS.map(|forms| relative_error(&expected, &self.attend(forms), self.value_offset.into()));
        println!("{label}: {:.1e} in the card's own form, {:.1e} in that of sm_86", errors[0], errors[1]);
        assert!(errors.iter().all(|error| error.is_finite()), "{label}: an output is not finite");
        errors[0].max(errors[1])
    }

    fn check(&self, label: &str) {
        assert!(self.error(label) <= BOUND, "{label}");
    }
}

/// Turns 96 channels as H3 does, by 16 frequencies along each of three axes.
fn rotate(rows: &mut [Row]) {
    for (index, row) in rows.iter_mut().enumerate() {
        for pair in 0..48 {
            let place = [index / 64, index / 8 % 8, index % 8][pair / 16];
            let (sine, cosine) = (place as f32 * 1e4f32.powf(-((pair % 16) as f32) / 16.0)).sin_cos();
            let [low, high] = [row[pair], row[48 + pair]];
            [row[pair], row[48 + pair]] = [low * cosine - high * sine, high * cosine + low * sine];
        }
    }
}

#[test]
#[ignore = "needs a CUDA device"]
fn copes_with_random_inputs_and_sharp_scores() {
    let mut head = Head::random(600);
    head.check("random");
    head.queries.as_flattened_mut().iter_mut().for_each(|value| *value *= 4.0);
    head.check("scores four times as large");
}

#[test]
#[ignore = "needs a CUDA device"]
fn copes_with_an_offset_in_the_keys_even_once_it_is_rotated() {
    let offset = normal(1, 3)[0];
    let shifted = |size: f32| {
        let mut head = Head::random(600);
        head.keys.iter_mut().flat_map(|key| key.iter_mut().zip(offset)).for_each(|(value, by)| *value += size * by);
        head
    };
    shifted(100.0).check("keys with an offset of 100");
    // What the rotation leaves of it differs from key to key, and makes the scores sharp.
    let mut head = shifted(10.0);
    [&mut head.queries, &mut head.keys].into_iter().for_each(|rows| rotate(rows));
    head.check("keys with an offset of 10, then rotated");
}

#[test]
#[ignore = "needs a CUDA device"]
fn copes_with_an_offset_in_the_values() {
    let mut head = Head { value_offset: 100.0, ..Head::random(600) };
    head.values.as_flattened_mut().iter_mut().for_each(|value| *value += 100.0);
    head.check("values with an offset of 100");
}

#[test]
#[ignore = "needs a CUDA device"]
fn copes_with_outliers_in_channels_rows_and_single_places() {
    let mut head = Head::random(600);
    head.queries.iter_mut().for_each(|row| row[3] *= 30.0);
    head.keys.iter_mut().for_each(|row| row[70] *= 30.0);
    head.values.iter_mut().for_each(|row| row[9] *= 30.0);
    head.check("a channel 30 times as large in each input");

    let mut head = Head::random(600);
    for row in [&mut head.queries[5], &mut head.keys[77], &mut head.values[300]] {
        row.iter_mut().for_each(|value| *value *= 10.0);
    }
    head.check("a row 10 times as large in each input");

    let mut head = Head::random(600);
    for rows in [&mut head.queries, &mut head.keys, &mut head.values] {
        rows.as_flattened_mut().iter_mut().step_by(997).for_each(|value| *value = 30f32.copysign(*value));
    }
    head.check("one value in 997 at 30");
}

#[test]
#[ignore = "needs a CUDA device"]
fn copes_with_huge_outliers_and_passes_on_what_is_no_number() {
    let mut head = Head::random(300);
    [head.queries[5][3], head.keys[77][3], head.values[200][9]] = [400_000.0; 3];
    head.error("a value of 400,000 in each input");
    head.keys[0][0] = f32::NAN;
    assert!(FORMS.into_iter().all(|forms| head.attend(forms).iter().any(|value| value.is_nan())));
}

/// One key takes about half of the attention, through a channel of its own. The others share the rest.
fn check_sink(positions: usize) {
    const SINK: usize = 3;
    let mut head = Head::random(positions);
    head.queries.iter_mut().for_each(|query| query[0] = (CHANNELS as f32).sqrt());
    head.keys.iter_mut().for_each(|key| key[0] = 0.0);
    head.keys[SINK][0] = (positions as f32).ln();
    head.check(&format!("a sink among {positions} keys"));
    // Now the output is the diffuse part alone.
    head.values[SINK] = [0.0; CHANNELS];
    head.check(&format!("a sink of no value among {positions} keys"));
    head.values.iter_mut().skip(SINK + 1).flatten().for_each(|value| *value += 1.0);
    head.check(&format!("a sink of no value among {positions} keys whose values have an offset"));
}

#[test]
#[ignore = "needs a CUDA device"]
fn copes_with_diffuse_attention_beside_a_sink() {
    check_sink(12_000);
}

#[test]
#[ignore = "needs a CUDA device"]
fn long_diffuse_attention_beside_a_sink_is_not_rounded_away() {
    check_sink(109_062);
}

#[test]
#[ignore = "needs a CUDA device"]
fn copes_with_heads_that_are_too_wide_by_refusing_them() {
    let backend: &mut dyn Backend = &mut open(Fast, None);
    let [query, output] = [(); 2].map(|()| backend.allocate(4, CHANNELS + 8).unwrap());
    let attention =
        Attention { query, keys: query, values: query, heads: 1, key_heads: 1, scale: 1.0, causal: false, output };
    let outcome = backend.record(QuantisedAttention(attention)).and_then(|()| backend.finish());
    assert!(outcome.unwrap_err().to_string().contains("--attention bf16"));
}

/// A clip of 15 seconds, with its queries, keys and values interleaved in BF16, where their offsets pass 2³¹.
#[test]
#[ignore = "needs a real CUDA device with 8 GB"]
fn long_clip_of_109_000_rows_is_within_the_bound() {
    const ROWS: usize = 109_062;
    const HEADS: usize = 56;
    // The heads go round so many triples, a prime, and so none meets a triple twice.
    const TRIPLES: usize = 131_071;
    let mut pool = normal(3 * TRIPLES, 0);
    for (index, row) in pool.iter_mut().enumerate() {
        for (channel, value) in row.iter_mut().enumerate() {
            let shaped = [0.2 * *value, *value + (channel % 7) as f32, *value][index % 3];
            *value = f32::from_bits(shaped.to_bits() & 0xffff_0000);
        }
    }
    let pairs = pool.as_flattened().chunks(2);
    let words: Vec<u32> = pairs.map(|pair| pair[0].to_bits() >> 16 | pair[1].to_bits()).collect();
    let part = |row: usize, head: usize, part: usize| &pool[3 * ((row * HEADS + head) % TRIPLES) + part];
    let sample = [0, 54_321, 100_001, ROWS - 1];
    let expected = std::thread::scope(|scope| {
        let of_head = move |row, head| {
            reference(part(row, head, 0), 1.0, (0..ROWS).map(|at| [part(at, head, 1), part(at, head, 2)]))
        };
        let threads = sample.map(|row| scope.spawn(move || (0..HEADS).flat_map(|head| of_head(row, head)).collect()));
        threads.map(|thread| -> Vec<f64> { thread.join().unwrap() })
    });

    for forms in FORMS {
        let cuda = &mut open(Fast, forms);
        let triples = cuda.allocate(ROWS * HEADS, 3 * CHANNELS / 2).unwrap();
        for first in (0..ROWS * HEADS).step_by(TRIPLES) {
            let portion = triples.slice(first..triples.rows().min(first + TRIPLES));
            cuda.write_words(portion, &words[..portion.size()]).unwrap();
        }
        let result = cuda.allocate(ROWS, HEADS * CHANNELS / 2).unwrap();
        let all = Operand::bf16(cuda.address(triples), 3 * HEADS * CHANNELS);
        let inputs = [0, 1, 2].map(|part| HeadRows { rows: all.at(0, part * CHANNELS), head_stride: 3 * CHANNELS });
        let (output, heads) = (Operand::bf16(cuda.address(result), HEADS * CHANNELS), HEADS);
        let flash = Flash {
            inputs,
            output,
            rows: ROWS,
            positions: ROWS,
            heads,
            key_heads: heads,
            width: CHANNELS,
            causal: false,
        };
        launch(cuda, &flash).unwrap();
        for (row, expected) in sample.into_iter().zip(&expected) {
            let mut words = vec![0; result.width()];
            cuda.read_words(result.slice(row..row + 1), &mut words).unwrap();
            let actual: Vec<_> =
                words.iter().flat_map(|word| [word << 16, word & 0xffff_0000]).map(f32::from_bits).collect();
            let error = relative_error(expected, &actual, 0.0);
            println!("row {row} of {ROWS}, {}: {error:.1e}", cuda.device().description);
            assert!(error <= BOUND);
        }
    }
}

#[test]
fn heads_are_grouped_so_that_few_places_stay_idle() {
    assert_eq!(heads_at_once(56, 300, 10, 132), 56);
    // Groups of 17 would take 86 waves, and these take 84.
    assert_eq!(heads_at_once(56, 17, 197, 132), 16);
    assert_eq!(heads_at_once(56, 1, 3000, 132), 1);
}
