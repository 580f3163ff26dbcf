//! RMS and layer normalisation, with a shift and a scale.

use dipper_ops::operations::ModulatedNorm;

use super::{Context, row_of};
use crate::simd::Simd;

pub fn run<S: Simd>(context: &mut Context<S>, &ModulatedNorm { input, norm, modulation, output }: &ModulatedNorm) {
    let (store, width) = (context.store, output.width());
    let bias = norm.bias.map(|bias| store.get(bias));
    let tables = modulation.map(|all| (store.get::<u32>(all.choices), store.get(all.shifts), store.get(all.scales)));
    let tables = tables.as_ref().map(|(choices, shifts, scales)| (&**choices, &**shifts, &**scales));
    let (input, weight, bias) = (&*store.get(input), &*store.get(norm.weight), bias.as_deref());
    context.for_rows(
        output,
        4,
        #[inline(always)]
        |row, output| {
            ModulatedNorm::normalise(row_of(input, row, width), weight, bias, norm.epsilon, output);
            if let Some((choices, shifts, scales)) = tables {
                let entry = choices[row] as usize;
                ModulatedNorm::modulate(row_of(shifts, entry, width), row_of(scales, entry, width), output);
            }
        },
    );
}
