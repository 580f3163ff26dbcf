//! Records the tensors of a model's layers, and compares another run's with them.

use std::collections::BTreeMap;

use dipper_ops::cases::Outcome;
use dipper_stream::Precision;
use dipper_text::{Point, Probe};

/// Every layer's tensors, `[tokens, hidden]` each, in the order in which they are computed.
#[derive(Default)]
pub struct Recording(pub BTreeMap<(usize, Point), Vec<f32>>);

impl Probe for Recording {
    fn tensor(&mut self, layer: usize, point: Point, values: &mut [f32]) {
        self.0.entry((layer, point)).or_default().extend_from_slice(values);
    }
}

/// Records a run while putting the expected tensor in place of each, so that an error shows where it is made and nowhere
/// else. Outputs are replaced too: one that nearly cancels the residual would have its error counted again, magnified.
pub struct Feeder<'a> {
    pub expected: &'a Recording,
    pub actual: Recording,
}

impl Probe for Feeder<'_> {
    fn tensor(&mut self, layer: usize, point: Point, values: &mut [f32]) {
        let seen = self.actual.0.get(&(layer, point)).map_or(0, Vec::len);
        self.actual.tensor(layer, point, values);
        values.copy_from_slice(&self.expected.0[&(layer, point)][seen..][..values.len()]);
    }
}

/// How far one tensor is from the expected one.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Difference {
    pub layer: usize,
    pub tensor: &'static str,
    /// `‖actual − expected‖ / ‖expected‖`
    pub relative_error: f64,
    /// Relative to the largest expected value.
    pub largest_error: f32,
}

/// The relative error that a block may make on the reference's input.
pub fn bound(precision: Precision, bit_exact: bool) -> f64 {
    match precision {
        Precision::Exact if bit_exact => 0.0,
        Precision::Exact => 2e-5,
        Precision::Native => 2e-2,
        Precision::Int8 | Precision::Fp8 => 5e-2,
        Precision::Int4 => 5e-1,
    }
}

/// `‖actual − expected‖ / ‖expected‖`, which is infinite if either holds a NaN.
pub fn relative_error(expected: &[f32], actual: &[f32]) -> f64 {
    let squared = |value: f32| f64::from(value).powi(2);
    let error: f64 = expected.iter().zip(actual).map(|(expected, actual)| squared(expected - actual)).sum();
    let relative = (error / expected.iter().copied().map(squared).sum::<f64>().max(f64::MIN_POSITIVE)).sqrt();
    if relative.is_nan() { f64::INFINITY } else { relative }
}

pub fn differences(expected: &Recording, actual: &Recording) -> Vec<Difference> {
    let compare = |((&(layer, point), expected), actual): ((_, &Vec<f32>), &Vec<f32>)| {
        let largest_error = Outcome::compare(expected, actual, 0.0).largest_error;
        Difference {
            layer,
            tensor: Point::name(point),
            relative_error: relative_error(expected, actual),
            largest_error,
        }
    };
    expected.0.iter().zip(actual.0.values()).map(compare).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_recorded_where_it_is_made_and_the_next_block_gets_the_expected_input() {
        let mut expected = Recording::default();
        expected.tensor(0, Point::Hidden, &mut [3.0, 4.0]);
        expected.tensor(1, Point::AttentionOutput, &mut [1.0]);
        let mut feeder = Feeder { expected: &expected, actual: Recording::default() };
        let (mut first, mut second, mut output) = ([3.0], [4.5], [f32::NAN]);
        feeder.tensor(0, Point::Hidden, &mut first);
        feeder.tensor(0, Point::Hidden, &mut second);
        feeder.tensor(1, Point::AttentionOutput, &mut output);
        assert_eq!([second, output], [[4.0], [1.0]]);
        let errors: Vec<_> =
            differences(&expected, &feeder.actual).iter().map(|difference| difference.relative_error).collect();
        assert_eq!(errors, [0.1, f64::INFINITY]);
    }
}
