//! Experts that come in one call each share their sorted choices, but only while those are true.

use dipper_ops::Arithmetic::Fast;
use dipper_ops::cases::Outcome;
use dipper_ops::operations::{Activation, Add, Experts};
use dipper_ops::{Backend, Format, Matrix, Reference, Result, random_values};

use super::open;

const ROWS: usize = 20;
const WIDTH: usize = 128;
const EXPERTS: usize = 3;

/// Sweeps over the experts three times: at first, with other choices, and with another input. Returns the outputs, and
/// how many launches each call took.
fn sweep(backend: &mut dyn Backend) -> Result<(Vec<f32>, Vec<u64>)> {
    let [input, change, choices, scratch, output] =
        [(ROWS, WIDTH), (ROWS, WIDTH), (ROWS, 2), (2 * ROWS, WIDTH), (2 * ROWS, WIDTH)]
            .map(|(rows, width)| backend.allocate(rows, width).unwrap());
    for (tensor, seed) in [(input, 1), (change, 2)] {
        backend.write_words(tensor, bytemuck::cast_slice(&random_values(tensor.size(), 2.0, seed)))?;
    }
    let matrix = |seed: usize| [Matrix::random(Format::Mxfp4, WIDTH, WIDTH, seed as u64).unwrap()];
    let slot @ [gate, up, down] = [0, 1, 2].map(|seed| backend.load(&matrix(seed)).unwrap());
    let (mut outputs, mut launches) = (vec![0.0; 3 * output.size()], Vec::new());
    for (round, outputs) in outputs.chunks_mut(output.size()).enumerate() {
        if round < 2 {
            backend
                .write_words(choices, &Vec::from_iter((0..2 * ROWS).map(|pair| ((pair + round) % EXPERTS) as u32)))?;
        } else {
            backend.record(Add { input: change, scale: 1.0, target: input })?;
        }
        for first in 0..EXPERTS {
            slot.into_iter()
                .zip(3 * first..)
                .try_for_each(|(weights, seed)| backend.replace(weights, &matrix(seed)))?;
            let (before, activation) = (backend.counters().launches, Activation::Silu);
            backend.record(Experts { input, choices, first, gate, up, down, activation, scratch, output })?;
            launches.push(backend.counters().launches - before);
        }
        backend.read_words(output, bytemuck::cast_slice_mut(outputs))?;
    }
    Ok((outputs, launches))
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_sweep_sorts_once_and_sees_every_change() {
    let ((expected, _), (actual, launches)) =
        (sweep(&mut Reference::default()).unwrap(), sweep(&mut open(Fast, None)).unwrap());
    let outcome = Outcome::compare(&expected, &actual, 2e-2);
    assert!(outcome.passed(), "{outcome:?}");
    assert_eq!(launches, [4, 2, 2].repeat(3));
}
