//! Work beyond the scratch is done in parts, with the same bits, and no operation allocates.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use dipper_cpu::Cpu;
use dipper_ops::operations::{Activation, Attention, Experts, Linear};
use dipper_ops::{Arithmetic, Backend, Format, Operation, Reference, Tensor};

use crate::{options, random_stack, random_tensor};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs the operation that `build` makes, and returns its result. A scratch that had to grow counts as an allocation.
pub fn run_without_allocating(
    cpu: &mut dyn Backend,
    build: impl Fn(&mut dyn Backend) -> (Operation, Tensor),
) -> Vec<f32> {
    let (operation, output) = build(cpu);
    cpu.counters().count(&operation);
    let before = ALLOCATIONS.get();
    cpu.run(&operation).unwrap();
    assert_eq!(ALLOCATIONS.get(), before, "{operation:?}");
    cpu.fetch(output).unwrap()
}

/// Checks the bits of the result that `build` names.
pub fn check(build: impl Fn(&mut dyn Backend) -> (Operation, Tensor)) {
    let reference: &mut dyn Backend = &mut Reference::default();
    let (operation, output) = build(reference);
    reference.run(&operation).unwrap();
    let expected = reference.fetch(output).unwrap();
    for threads in [1, 3] {
        let actual = run_without_allocating(&mut Cpu::new(options(Arithmetic::Exact), threads).unwrap(), &build);
        assert!(expected.iter().zip(&actual).all(|pair| pair.0.to_bits() == pair.1.to_bits()), "{operation:?}");
    }
}

#[test]
fn products_beyond_the_scratch() {
    // The widest panel that is packed, in two batches; one too wide for that; more tokens than are queued at once.
    for [tokens, rows, columns] in [[70, 2, 36_864], [9, 2, 36_896], [66_000, 1, 3]] {
        check(|backend| {
            let (input, output) = (random_tensor(backend, tokens, columns), random_tensor(backend, tokens, rows));
            (Linear::new(input, random_stack(backend, Format::Bf16, [1, rows, columns]), output).into(), output)
        });
    }
}

#[test]
fn more_experts_than_a_batch_holds() {
    check(|backend| {
        let (count, choices) = (300, backend.allocate(100, 4).unwrap());
        backend.write_words(choices, &(0..400).map(|pair| pair * 7 % 300).collect::<Vec<_>>()).unwrap();
        let [gate, up, down] = [(); 3].map(|()| random_stack(backend, Format::Mxfp4, [count, 32, 32]));
        let [input, scratch, output] = [100, 400, 400].map(|rows| random_tensor(backend, rows, 32));
        let activation = Activation::Silu;
        (Experts { input, choices, first: 0, gate, up, down, activation, scratch, output }.into(), output)
    });
}

#[test]
fn attention_in_several_waves() {
    // Values so wide that the summaries of 11 bundles fill the shared scratch in a few blocks.
    check(|backend| {
        let (positions, key_heads, value_width) = (2 * Attention::BLOCK + 1, 11, 3000);
        let keys = random_tensor(backend, positions, key_heads * 130);
        let values = random_tensor(backend, positions, key_heads * value_width);
        let [query, output] = [130, value_width].map(|width| random_tensor(backend, 5, key_heads * width));
        (
            Attention { query, keys, values, heads: key_heads, key_heads, scale: 0.3, causal: true, output }.into(),
            output,
        )
    });
}

#[test]
fn the_memory_rate_is_measured() {
    let rate = dipper_cpu::memory_rate(2);
    assert!(rate.is_finite() && rate > 0.0, "{rate}");
}
