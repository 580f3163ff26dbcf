//! A residual connection with a gate for each channel.

use dipper_ops::operations::GatedAdd;

use super::{Context, row_of};
use crate::simd::Simd;

pub fn run<S: Simd>(context: &mut Context<S>, &GatedAdd { input, gates, target }: &GatedAdd) {
    let (store, width) = (context.store, target.width());
    let choices = gates.choices.map(|choices| store.get::<u32>(choices));
    let (input, table, choices) = (&*store.get(input), &*store.get(gates.table), choices.as_deref());
    context.for_rows(
        target,
        3,
        #[inline(always)]
        |row, target| {
            let entry = choices.map_or(0, |choices| choices[row] as usize);
            GatedAdd::row(row_of(input, row, width), row_of(table, entry, width), target);
        },
    );
}
