//! Matrix products in which both the weights and the activations have 8 bits.

use dipper_ops::eight_bit::quantise_row;
use dipper_ops::operations::{Activation, Glu, Quantise, QuantisedLinear};
use dipper_ops::{Operation, Weights};

use super::{Context, row_of};
use crate::memory::Disjoint;
use crate::product::Product;
use crate::product::strips::{self, Codes};
use crate::simd::{Simd, vectorised};

pub fn quantise<S: Simd>(context: &mut Context<S>, &Quantise { input, format, span, codes, scales }: &Quantise) {
    let (simd, store, [rows, columns], spans) = (context.simd, context.store, input.shape(), scales.width());
    let (input, mut codes, mut scales) = (&*store.get(input), store.get_mut::<u32>(codes), store.get_mut(scales));
    let (codes, scales) = (Disjoint::new(bytemuck::cast_slice_mut(&mut codes)), Disjoint::new(&mut scales));
    context.pool.spread(rows, 5 * rows * columns, &|range, scratch| {
        let values = scratch.take(columns);
        vectorised!(simd, {
            for row in range {
                values.copy_from_slice(row_of(input, row, columns));
                // SAFETY: each row is one item.
                let (codes, scales) = unsafe { (codes.part(row * columns, columns), scales.part(row * spans, spans)) };
                quantise_row(format, span, values, codes, scales);
            }
        });
    });
}

/// A product and a second matrix for the same input, which an activation joins before anything is written.
#[derive(Clone, Copy)]
pub struct Gated(pub QuantisedLinear, pub Option<(Weights, Activation)>);

impl Gated {
    /// The first three of a feed-forward half's parts as one, if they are the two products of one input and their
    /// joining. The second product's result is scratch there, and is not written.
    pub fn fusing(parts: &[Operation]) -> Option<Self> {
        match *parts {
            [
                Operation::QuantisedLinear(gate),
                Operation::QuantisedLinear(up),
                Operation::Glu(Glu { activation, .. }),
                ..,
            ] => Some(Self(gate, Some((up.weights, activation)))),
            _ => None,
        }
    }
}

pub fn multiply<S: Simd>(context: &mut Context<S>, Gated(linear, up): Gated) {
    let store = context.store;
    let (codes, scales) = (store.get::<u32>(linear.codes), store.get(linear.scales));
    let input = Codes { codes: bytemuck::cast_slice(&codes), scales: &scales, span: linear.span };
    let up = up.map(|(up, activation)| (store.matrices(up), activation));
    let product = Product { up, epilogue: linear.epilogue, ..Product::new(store.matrices(linear.weights), &[]) };
    strips::run(&product, &input, context, &mut store.get_mut(linear.output));
}
