//! Attention residuals.

use dipper_ops::operations::ResidualMix;

use super::{Context, row_of};
use crate::memory::Disjoint;
use crate::simd::{Simd, vectorised};

pub fn run<S: Simd>(context: &mut Context<S>, mix: &ResidualMix) {
    let (simd, store, [rows, width]) = (context.simd, context.store, mix.running.shape());
    let inputs = [mix.saved, mix.running, mix.norm, mix.projection].map(|tensor| store.get::<f32>(tensor));
    let [saved, running, norm, projection] = inputs.each_ref().map(|values| &**values);
    let direction = context.shared.take::<f32>(width);
    for (direction, (norm, projection)) in direction.iter_mut().zip(norm.iter().zip(projection)) {
        *direction = norm * projection;
    }
    let mut output = store.get_mut(mix.output);
    let output = Disjoint::new(&mut output);
    context.pool.spread(rows, 4 * saved.len(), &|range, _| {
        vectorised!(simd, {
            for row in range {
                let candidates = saved.chunks(width).skip(row).step_by(rows).chain([row_of(running, row, width)]);
                // SAFETY: each row is one item.
                ResidualMix::row(candidates, direction, mix.epsilon, unsafe { output.part(row * width, width) });
            }
        });
    });
}
