//! Images, whose rows take the place of embeddings.

use std::ops::Range;
use std::sync::Arc;

use dipper_sight::{Image, Tower};
use dipper_stream::blocks::BlockPlan;
use dipper_stream::{LoadOptions, Side};

use super::{Input, Model, Sequence};
use crate::{Error, Result};

/// An image in a prompt. The ids at its positions are not used.
#[derive(Clone, Debug)]
pub struct Placed {
    /// Its first position.
    pub start: usize,
    /// What is seen there.
    pub image: Image,
}

impl Placed {
    /// All its positions.
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.image.tokens()
    }
}

pub(super) struct Eyes {
    tower: Arc<Tower>,
    plan: BlockPlan,
    options: LoadOptions,
    /// The digest and the rows of the latest image that a step ended within.
    kept: Option<([u8; 32], Vec<f32>)>,
}

impl Sequence {
    /// Says where its images are, or will be. The tower looks at one only if a step comes to need its rows.
    pub fn place(&mut self, images: &[Placed]) {
        self.images = images.to_vec();
    }
}

impl Model {
    /// Lets it read images. The `plan` is from [`Tower::reserve`], on the budget that the model was planned with.
    pub fn add_tower(&mut self, tower: Arc<Tower>, plan: BlockPlan, options: &LoadOptions) {
        self.eyes = Some(Eyes { tower, plan, options: options.clone(), kept: None });
    }

    /// Overwrites the rows of the running sum, which is on `side`, where images stand.
    pub(super) fn embed_images(&mut self, inputs: &[Input], side: Side) -> Result<()> {
        let (hidden, mut first_row) = (self.architecture.hidden, 0);
        for Input { sequence, ids } in inputs {
            let step = sequence.length..sequence.length + ids.len();
            for placed in &sequence.images {
                let (whole, digest) = (placed.positions(), placed.image.digest());
                let part = whole.start.max(step.start)..whole.end.min(step.end);
                if part.is_empty() {
                    continue;
                }
                let eyes = self.eyes.as_mut().ok_or(Error::Image("this model takes no images".into()))?;
                let (earlier, rows) = match eyes.kept.take_if(|(other, _)| *other == digest) {
                    Some((_, rows)) => (true, rows),
                    None => {
                        let backend = self.devices.on(if self.devices.gpu.is_some() { Side::Gpu } else { Side::Cpu });
                        (false, eyes.tower.look(&placed.image, &eyes.plan, backend, &eyes.options)?)
                    }
                };
                let scratch = self.scratch[side as usize].as_ref().expect("the sums are on a prepared device");
                let row = first_row + part.start - step.start;
                let target = scratch.running.view(row + part.len(), hidden).slice(row..row + part.len());
                self.devices.on(side).write(target, &rows[(part.start - whole.start) * hidden..][..target.size()])?;
                // Another sequence may be the one that it was kept for.
                if earlier || part.end < whole.end {
                    eyes.kept = Some((digest, rows));
                }
            }
            first_row += ids.len();
        }
        Ok(())
    }
}
