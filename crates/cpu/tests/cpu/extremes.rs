//! Values that random cases never meet.

use dipper_cpu::{Cpu, Instructions};
use dipper_ops::cases::Outcome;
use dipper_ops::operations::Linear;
use dipper_ops::{Arithmetic, Backend, Format, Matrix, Reference, ScaleBlock, random_values};

use crate::options;

fn product(backend: &mut dyn Backend, matrix: &Matrix, values: &[f32]) -> Vec<f32> {
    let tokens = values.len() / matrix.columns();
    let [input, output] = [matrix.columns(), matrix.rows()].map(|width| backend.allocate(tokens, width).unwrap());
    let weights = backend.load(std::slice::from_ref(matrix)).unwrap();
    backend.write(input, values).unwrap();
    backend.record(Linear::new(input, weights, output)).unwrap();
    backend.fetch(output).unwrap()
}

fn fast_back_ends() -> impl Iterator<Item = Cpu> {
    Instructions::available().into_iter().map(|set| Cpu::with_instructions(options(Arithmetic::Fast), 1, set).unwrap())
}

#[test]
fn nan_and_infinity_reach_their_own_tokens_outputs_and_zeros_stay_zeros() {
    let mut values = random_values(11 * 64, 1.0, 1);
    (values[5], values[64 + 63], values[2 * 64 + 32]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
    values[3 * 64..4 * 64].fill(0.0);
    values[4 * 64..5 * 64].fill(1e-42);
    for mut cpu in fast_back_ends() {
        for format in Format::ALL {
            let output = product(&mut cpu, &Matrix::random(format, 20, 64, 2).unwrap(), &values);
            let (spoilt, sound) = output.split_at(3 * 20);
            let name = format!("{format:?} on {}", cpu.device().description);
            assert!(spoilt.iter().all(|value| !value.is_finite()), "{name}");
            assert!(sound.iter().all(|value| value.is_finite()) && sound[..20] == [0.0; 20], "{name}");
        }
    }
}

#[test]
fn every_fp8_code_has_its_value_and_nan_is_not_hidden() {
    let fill = |codes: &mut [u8], scales: &mut [u8]| {
        codes.chunks_mut(32).zip(0..=255).for_each(|(row, code)| row[usize::from(code) % 32] = code);
        scales.copy_from_slice(bytemuck::cast_slice(&[0.3f32, 7e-5]));
    };
    let matrix = Matrix::build(Format::Fp8Blocks(ScaleBlock::USUAL), 256, 32, fill).unwrap();
    let numbers = |sums: Vec<f32>| sums.into_iter().map(|sum| (!sum.is_nan()).then_some(sum)).collect::<Vec<_>>();
    let expected = numbers(product(&mut Reference::default(), &matrix, &[1.0; 32]));
    assert_eq!(expected.iter().flatten().count(), 254);
    for mut cpu in fast_back_ends() {
        assert_eq!(numbers(product(&mut cpu, &matrix, &[1.0; 32])), expected, "{}", cpu.device().description);
    }
}

#[test]
fn the_largest_codes_overflow_no_integer_sum() {
    let values = [[127.0; 32], [-127.0; 32]].concat();
    let (int8, int4, mxfp4) = (Format::Int8, Format::Int4, Format::Mxfp4);
    for (format, code) in [(int8, 0x7f), (int8, 0x81), (int4, 0x00), (int4, 0xff), (mxfp4, 0x77), (mxfp4, 0xff)] {
        let fill = |codes: &mut [u8], scales: &mut [u8]| {
            codes.fill(code);
            scales.fill(0x40);
        };
        let matrix = Matrix::build(format, 16, 32, fill).unwrap();
        let expected = product(&mut Reference::default(), &matrix, &values);
        for mut cpu in fast_back_ends() {
            let outcome = Outcome::compare(&expected, &product(&mut cpu, &matrix, &values), 1e-6);
            assert!(outcome.passed(), "{format:?} of {code:#x} on {}: {outcome:?}", cpu.device().description);
        }
    }
}
