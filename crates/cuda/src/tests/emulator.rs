//! The emulator finds the faults that it promises to find.

use dipper_ops::{Arithmetic, Backend, Result};

use super::open;
use crate::kernel::Argument::{Constant, Read, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

static FAULTS: Kernel = Kernel { entry: "faults", sources: &[include_str!("faults.cu")] };

const THREADS: usize = 64;

/// Whether the kernel gives the right numbers with this one of `faults.cu`'s faults.
fn is_right(fault: usize) -> Result<bool> {
    let mut cuda = open(Arithmetic::Exact, None);
    assert!(cuda.device().description.starts_with("Emulated"), "these faults would end a real device's context");
    let (input, output) = (cuda.allocate(THREADS, 4)?, cuda.allocate(THREADS, 1)?);
    let values: Vec<u32> = (0..4 * THREADS).map(|index| (index as f32).to_bits()).collect();
    cuda.write_words(input, &values)?;
    let arguments = [("FAULT", Constant(fault)), ("input", Read(input)), ("output", Write(output))];
    cuda.launch(&FAULTS, Grid::new(1, THREADS).with_shared(16 * THREADS), &[&arguments])?;
    let mut words = [0; THREADS];
    cuda.read_words(output, &mut words)?;
    Ok(words.iter().enumerate().all(|(thread, word)| *word == values[(thread + 1) % THREADS * 4]))
}

#[test]
#[ignore = "needs the emulator"]
fn a_fault_fails_its_launch_or_spoils_its_numbers() {
    assert!(is_right(0).unwrap());
    let causes = ["misaligned", "outside any allocation", "outside its array", "outside any allocation", "deadlock"];
    for (fault, cause) in (1..).zip(causes) {
        let message = is_right(fault).unwrap_err().to_string();
        assert!(message.contains("`faults`, block (0, 0, 0)") && message.contains(cause), "{fault}: {message}");
    }
    assert!(!is_right(6).unwrap() && !is_right(7).unwrap());
}
