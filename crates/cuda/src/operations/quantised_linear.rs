//! Products of weights and activations in 8 bits.

use dipper_ops::operations::QuantisedLinear;
use dipper_ops::{Format, Result};

use super::epilogue_bytes;
use super::product::{self, Input};
use crate::Cuda;
use crate::blas::Operand;
use crate::kernel::Argument::{Flag, Pointer, Read, Value, Word, Write};
use crate::kernel::Kernel;
use crate::launch::Grid;

/// Tensor cores keep about 14 bits of a sum in E4M3, so those of longer rows are taken in pieces that meet in f32.
const FP8_SPAN: usize = 1024;

static PLAIN: Kernel = Kernel { entry: "quantised_linear", sources: &[include_str!("quantised_linear.cu")] };

pub fn record(cuda: &mut Cuda, linear: &QuantisedLinear, exact: bool) -> Result<()> {
    let &QuantisedLinear { codes, scales, span, weights, epilogue, output } = linear;
    cuda.check_format(weights.format)?;
    let input = Input::apart(cuda, codes, scales, span);
    let target = Operand::f32(cuda.address(output), output.width());
    // Tensor cores read whole pieces of 16 bytes, and their sums are stored in pairs.
    if !exact
        && (input.values | input.stride as u64).is_multiple_of(16)
        && (target.address | target.at(1, 0).address).is_multiple_of(8)
    {
        let span = if weights.format == Format::Fp8Rows { FP8_SPAN } else { span };
        return product::store(cuda, Input { span, ..input }, weights, epilogue, target);
    }
    let (place, epilogue) = (cuda.stacks.acquire(weights, &cuda.stream)?, epilogue_bytes(epilogue));
    let arguments = [
        ("IS_FP8", Flag(weights.format == Format::Fp8Rows)),
        ("input", Pointer("const u8", input.values)),
        ("input_scales", Read(scales)),
        ("weights", Pointer("const u8", place.start)),
        ("weight_scales", Pointer("const float", place.start + place.scales_offset)),
        ("output", Write(output)),
        ("rows", Word(input.rows)),
        ("outputs", Word(weights.rows)),
        ("columns", Word(weights.columns)),
        ("span", Word(span)),
        ("epilogue", Value("Epilogue", 4, &epilogue)),
    ];
    cuda.launch(&PLAIN, Grid::covering(32 * output.size()), &[&arguments])
}
