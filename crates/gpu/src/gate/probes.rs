//! Small fused products, one for each ending, whose tiles pass both ends.
//!
//! Their inputs lose nothing in 8 or 16 bits, so they face a far tighter tolerance than a whole block could.

use dipper_ops::cases::Outcome;
use dipper_ops::operations::{
    Activation, AddBias, Affine, Epilogue, GatedAdd, Gates, Glu, HeadNorm, Heads, Linear, QuantisedLinear,
};
use dipper_ops::{Backend, Format, Matrix, Operation, Pages, Reference, Result, Tensor, Weights, random_values};

use crate::{Gpu, operations};

const VECTORS: usize = 70;
const ROWS: usize = 136;
const HEAD_WIDTH: usize = 128;
/// More columns than an `f32` can add up exactly, or than a span has, and no whole number of turns.
const LONG: usize = 1104;
const SPAN: usize = 1024;

/// What follows the product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sequel {
    /// Nothing, and in int8 its codes are as large as they can be.
    Nothing,
    /// A gate, after several spans of weights that are aligned no better than in a mapped file.
    Gate,
    /// A bias and SwiGLU.
    Swiglu,
    /// Queries, keys and values.
    Heads,
}

/// A product with weights in BF16 or int8.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub format: Format,
    pub sequel: Sequel,
}

pub fn all(format: Format) -> [Probe; 4] {
    [Sequel::Nothing, Sequel::Gate, Sequel::Swiglu, Sequel::Heads].map(|sequel| Probe { format, sequel })
}

/// The tensors of a probe on one back end.
struct Tensors<'a> {
    backend: &'a mut dyn Backend,
    made: Vec<Tensor>,
}

impl Tensors<'_> {
    fn words(&mut self, width: usize, words: &[u32]) -> Result<Tensor> {
        let tensor = self.backend.allocate(words.len() / width, width)?;
        self.made.push(tensor);
        self.backend.write_words(tensor, words).map(|()| tensor)
    }

    /// Multiples of 1/64 within ±2.
    fn random(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        let values = random_values(rows * width, 127.0, self.made.len() as u64);
        self.words(width, &values.iter().map(|value| (value.round() / 64.0).to_bits()).collect::<Vec<_>>())
    }
}

impl Probe {
    /// Compares the device, with all that it fuses, with the reference.
    pub fn check(self, gpu: &mut Gpu) -> Result<Outcome> {
        let tolerance = match (self.format, self.sequel) {
            (Format::Bf16, _) => 2e-5,
            (_, Sequel::Nothing) => 0.0,
            _ => 2e-6,
        };
        let expected = self.results(&mut Reference::default(), one_by_one)?;
        let actual = self.results(gpu, operations::run_fused)?;
        let outcomes = expected.iter().zip(&actual).map(|(one, other)| Outcome::compare(one, other, tolerance));
        Ok(outcomes.fold(Outcome::default(), Outcome::worst))
    }

    /// Sets the probe up, has `run` record its parts, and reads what they leave.
    pub fn results<B: Backend>(
        self,
        backend: &mut B,
        run: fn(&mut B, &[Operation]) -> Result<()>,
    ) -> Result<Vec<Vec<f32>>> {
        let weights = backend.load(&[self.matrix()?])?;
        let mut tensors = Tensors { backend, made: Vec::new() };
        let sums = tensors.random(VECTORS, weights.rows)?;
        let product = self.product(&mut tensors, weights, sums)?;
        let (sequel, outputs) = self.sequel(&mut tensors, sums)?;
        let made = tensors.made;
        run(backend, &[product, sequel].concat())?;
        let backend: &mut dyn Backend = backend;
        let results = outputs.into_iter().map(|output| backend.fetch(output)).collect();
        made.into_iter().for_each(|tensor| backend.free(tensor));
        backend.unload(weights);
        results
    }

    fn matrix(self) -> Result<Matrix> {
        let (rows, columns, offset) = match self.sequel {
            Sequel::Nothing => (ROWS, LONG, 0),
            Sequel::Gate => (ROWS, LONG, 8),
            Sequel::Swiglu => (ROWS, 80, 0),
            Sequel::Heads => (6 * HEAD_WIDTH, 48, 0),
        };
        let random = Matrix::random(self.format, rows, columns, 1)?;
        let mut pages = Pages::new(offset + self.format.bytes(rows, columns))?;
        pages[offset..].copy_from_slice(&[random.codes().as_ref(), random.scales()].concat());
        if self.sequel == Sequel::Nothing && self.format.is_eight_bit() {
            pages[..rows * columns].iter_mut().for_each(|code| *code = 0x80 | *code & 1);
        }
        Matrix::from_joined(self.format, rows, columns, pages.freeze().slice(offset..))
    }

    fn product(self, tensors: &mut Tensors, weights: Weights, output: Tensor) -> Result<Vec<Operation>> {
        let bias = (self.sequel == Sequel::Swiglu).then(|| tensors.random(1, weights.rows)).transpose()?;
        if !self.format.is_eight_bit() {
            let input = tensors.random(VECTORS, weights.columns)?;
            let affine = bias.map(|bias| Affine { input, weights, bias, output }.into());
            return Ok(vec![affine.unwrap_or(Linear::new(input, weights, output).into())]);
        }
        let code = |value: f32| if self.sequel == Sequel::Nothing { 127 - i8::from(value < 0.0) } else { value as i8 };
        let codes: Vec<i8> = random_values(VECTORS * weights.columns, 127.0, 2).into_iter().map(code).collect();
        let codes = codes.as_chunks().0.iter().map(|quad: &[i8; 4]| bytemuck::cast(*quad));
        let span = if self.sequel == Sequel::Gate { SPAN } else { weights.columns };
        let codes = tensors.words(weights.columns / 4, &codes.collect::<Vec<_>>())?;
        let scales = tensors.random(VECTORS, weights.columns.div_ceil(span))?;
        let product = QuantisedLinear { codes, scales, span, weights, epilogue: Epilogue::Store, output };
        Ok([product.into()].into_iter().chain(bias.map(|bias| AddBias { bias, target: output }.into())).collect())
    }

    /// The operations after the product, and the tensors that they leave.
    fn sequel(self, tensors: &mut Tensors, sums: Tensor) -> Result<(Vec<Operation>, Vec<Tensor>)> {
        Ok(match self.sequel {
            Sequel::Nothing => (Vec::new(), vec![sums]),
            Sequel::Gate => {
                let choices = tensors.words(1, &(0..VECTORS as u32).map(|vector| vector % 3).collect::<Vec<_>>())?;
                let gates = Gates { table: tensors.random(3, ROWS)?, choices: Some(choices) };
                let target = tensors.random(VECTORS, ROWS)?;
                (vec![GatedAdd { input: sums, gates, target }.into()], vec![target])
            }
            Sequel::Swiglu => {
                let gate = tensors.random(VECTORS, ROWS)?;
                (vec![Glu { gate, up: sums, activation: Activation::Silu }.into()], vec![gate])
            }
            Sequel::Heads => {
                let angles = tensors.random(VECTORS, 96)?;
                let gather = |part: usize| {
                    let norm = HeadNorm { weight: Some(tensors.random(1, HEAD_WIDTH)?), epsilon: 1e-5 };
                    let (norm, angles) = (part < 2).then_some((norm, angles)).unzip();
                    let (first, stride) = (part * HEAD_WIDTH, 3 * HEAD_WIDTH);
                    let output = tensors.random(VECTORS, 2 * HEAD_WIDTH)?;
                    Ok((Operation::Heads(Heads { input: sums, first, stride, heads: 2, norm, angles, output }), output))
                };
                (0..3).map(gather).collect::<Result<_>>()?
            }
        })
    }
}

/// Records operations with nothing fused.
pub fn one_by_one(backend: &mut impl Backend, operations: &[Operation]) -> Result<()> {
    operations.iter().try_for_each(|operation| backend.run(operation))
}
