//! Activations of more than 2³¹ values. Only a few of their rows are written, and the rest take no memory.

use dipper_cpu::Cpu;
use dipper_ops::cases::Outcome;
use dipper_ops::operations::{Affine, Attention, Axis, Heads, Unfold};
use dipper_ops::{Arithmetic, Backend, Format, Operation, Reference, Tensor, random_values};

use crate::{options, random_stack, random_tensor};

/// The rows at the end of a huge tensor that hold numbers. All start past 2³¹ values.
const FILLED: usize = 2;

fn huge_tensor(backend: &mut dyn Backend, width: usize) -> Tensor {
    let first = (1usize << 31).div_ceil(width);
    let tensor = backend.allocate(first + FILLED, width).unwrap();
    backend.write(last_rows(tensor), &random_values(FILLED * width, 1.0, tensor.buffer() as u64)).unwrap();
    tensor
}

fn last_rows(tensor: Tensor) -> Tensor {
    tensor.slice(tensor.rows() - FILLED..tensor.rows())
}

/// `build` makes an operation and names its result. It is told whether the reference will run it.
fn check(build: impl Fn(&mut dyn Backend, bool) -> (Operation, Tensor)) {
    let result = |backend: &mut dyn Backend, is_reference| {
        let (operation, output) = build(backend, is_reference);
        backend.run(&operation).unwrap();
        backend.fetch(output).unwrap()
    };
    let expected = result(&mut Reference::default(), true);
    assert!(expected.iter().any(|value| *value != 0.0));
    for (arithmetic, tolerance) in [(Arithmetic::Exact, 0.0), (Arithmetic::Fast, 2e-5)] {
        let actual = result(&mut Cpu::new(options(arithmetic), 3).unwrap(), false);
        let outcome = Outcome::compare(&expected, &actual, tolerance);
        assert!(outcome.passed(), "{arithmetic:?}: {outcome:?}");
    }
}

#[test]
#[ignore = "slow: tensors of 8 GiB"]
fn activation_offsets_past_two_to_the_31_pass() {
    check(|backend, is_reference| {
        let input = huge_tensor(backend, 4096);
        let (weights, bias) = (random_stack(backend, Format::Bf16, [1, 3, 4096]), random_tensor(backend, 1, 3));
        let input = if is_reference { last_rows(input) } else { input };
        let output = backend.allocate(input.rows(), 3).unwrap();
        (Affine { input, weights, bias, output }.into(), last_rows(output))
    });
    check(|backend, _| {
        let input = huge_tensor(backend, 1 << 20);
        let output = backend.allocate(input.rows(), 64).unwrap();
        (Heads { input, first: 5, stride: 100, heads: 2, norm: None, angles: None, output }.into(), output)
    });
    check(|backend, _| {
        let (values, output) = (huge_tensor(backend, 1 << 20), backend.allocate(70, 32).unwrap());
        let (query, keys) = (random_tensor(backend, 70, 32), random_tensor(backend, values.rows(), 32));
        (Attention { query, keys, values, heads: 2, key_heads: 2, scale: 0.3, causal: false, output }.into(), output)
    });
    check(|backend, _| {
        let (input, output) = (huge_tensor(backend, 128), backend.allocate(5, 3 * 128).unwrap());
        let samples = Axis { taps: 3, padding: [1, 1], ..Axis::pointwise(input.rows()) };
        let axes = [Axis::pointwise(1), Axis::pointwise(1), samples];
        (Unfold { input, axes, first: input.rows() - 5, output }.into(), output)
    });
}
