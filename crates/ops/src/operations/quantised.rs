//! Matrix products in which both the weights and the activations have 8 bits.

use super::{Definition, Epilogue};
use crate::eight_bit::{ROTATED, from_e4m3, quantise_row};
use crate::math::{dot, with_fma};
use crate::{Format, Store, Tensor, Weights};

/// The most columns whose products an `i32` can add up.
const LONGEST_SPAN: usize = 1 << 17;

/// Whether `codes` and `scales` are those of rows of `columns` values. Only integers can have several spans in a row.
fn are_rows(format: Format, columns: usize, span: usize, codes: Tensor, scales: Tensor) -> bool {
    format.is_eight_bit()
        && columns.is_multiple_of(format.column_step())
        && (1..=columns.min(LONGEST_SPAN)).contains(&span)
        && (span == columns || (format != Format::Fp8Rows && span.is_multiple_of(ROTATED)))
        && codes.width() == columns / 4
        && scales.shape() == [codes.rows(), columns.div_ceil(span)]
}

/// Rounds activations to 8 bits, as [`quantise_row`] does.
#[derive(Clone, Copy, Debug)]
pub struct Quantise {
    /// `[T, columns]`
    pub input: Tensor,
    /// That of the weights that the codes will meet.
    pub format: Format,
    /// The columns that share a scale: all, or with integers a multiple of 256. The last span may be shorter.
    pub span: usize,
    /// `[T, columns / 4]` words, each with its first column in the low byte. No integer code is −128.
    pub codes: Tensor,
    /// `[T, spans]`
    pub scales: Tensor,
}

impl Quantise {
    /// The product of these codes with `weights`.
    pub fn multiply(&self, weights: Weights, epilogue: Epilogue, output: Tensor) -> QuantisedLinear {
        QuantisedLinear { codes: self.codes, scales: self.scales, span: self.span, weights, epilogue, output }
    }
}

impl Definition for Quantise {
    fn fits(&self) -> bool {
        are_rows(self.format, self.input.width(), self.span, self.codes, self.scales)
            && self.codes.rows() == self.input.rows()
    }

    fn reference(&self, store: &Store) {
        let (columns, input) = (self.input.width(), store.get::<f32>(self.input));
        let (mut codes, mut scales) = (store.get_mut::<u32>(self.codes), store.get_mut(self.scales));
        let codes = bytemuck::cast_slice_mut(&mut codes).chunks_mut(columns);
        for ((input, codes), scales) in input.chunks(columns).zip(codes).zip(scales.chunks_mut(self.scales.width())) {
            quantise_row(self.format, self.span, &mut input.to_vec(), codes, scales);
        }
    }
}

/// `output[t] = weights · input[t]`, for an input that [`Quantise`] has rounded.
///
/// The products of a span's codes are added up, integers exactly. Span after span, that sum is multiplied by the
/// span's scale and added to a total, in two roundings. The total times the weights' scale goes to the epilogue.
#[derive(Clone, Copy, Debug)]
pub struct QuantisedLinear {
    /// `[T, columns / 4]` words.
    pub codes: Tensor,
    /// `[T, spans]`
    pub scales: Tensor,
    /// The columns that share a scale.
    pub span: usize,
    /// One matrix `[rows, columns]` in one of [`Format::EIGHT_BIT`].
    pub weights: Weights,
    /// What becomes of the sums.
    pub epilogue: Epilogue,
    /// `[T, rows]`
    pub output: Tensor,
}

impl QuantisedLinear {
    /// Multiplies codes of any kind, given their `decode` and the `sum` of a span's products.
    #[inline(always)]
    fn product<Code>(&self, store: &Store, decode: impl Fn(u8) -> Code, sum: impl Fn(&[Code], &[Code]) -> f32) {
        let (matrix, Weights { rows, columns, .. }) = (&store.matrices(self.weights)[0], self.weights);
        let decoded = |codes: &[u8]| codes.iter().map(|code| decode(*code)).collect::<Vec<_>>();
        let input = decoded(bytemuck::cast_slice(&store.get::<u32>(self.codes)));
        let (scales, mut output) = (store.get::<f32>(self.scales), store.get_mut(self.output));
        for (row, weights) in matrix.codes().chunks(columns).map(decoded).enumerate() {
            let inputs = input.chunks(columns).zip(scales.chunks(self.scales.width()));
            for ((input, scales), output) in inputs.zip(output.chunks_mut(rows)) {
                let mut total = 0.0;
                for ((input, weights), scale) in input.chunks(self.span).zip(weights.chunks(self.span)).zip(scales) {
                    total += sum(input, weights) * scale;
                }
                self.epilogue.apply(total * matrix.row_scale(row), &mut output[row]);
            }
        }
    }
}

#[inline(always)]
fn integer_dot(left: &[i16], right: &[i16]) -> f32 {
    left.iter().zip(right).map(|(left, right)| i32::from(*left) * i32::from(*right)).sum::<i32>() as f32
}

impl Definition for QuantisedLinear {
    fn fits(&self) -> bool {
        are_rows(self.weights.format, self.weights.columns, self.span, self.codes, self.scales)
            && self.weights.count == 1
            && self.output.shape() == [self.codes.rows(), self.weights.rows]
    }

    fn reference(&self, store: &Store) {
        with_fma(
            #[inline(always)]
            || match self.weights.format {
                Format::Fp8Rows => self.product(store, from_e4m3, dot),
                _ => self.product(store, |code| i16::from(code as i8), integer_dot),
            },
        );
    }

    fn weight_bytes(&self) -> usize {
        self.weights.matrix_bytes()
    }
}
