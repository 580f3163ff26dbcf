//! The places on a card that units which stream take in turn.

use dipper_ops::{Backend, Matrix, Weights};

use super::BlockPlan;
use crate::Result;

struct Slot {
    /// The kind of the units that fit.
    kind: usize,
    stacks: Vec<Weights>,
    occupant: Option<usize>,
}

/// Stacks that are made once and refilled. A device that shares the host's memory has none.
#[derive(Default)]
pub(super) struct Slots {
    /// The one that was filled longest ago comes first.
    slots: Vec<Slot>,
}

impl Slots {
    /// Makes the slots that a plan has counted.
    pub fn reserve(&mut self, plan: &BlockPlan, backend: &mut dyn Backend) -> Result<()> {
        for kind in plan.slot_kinds() {
            let slot = self.slots.len();
            self.slots.push(Slot { kind, stacks: Vec::new(), occupant: None });
            for shape in &plan.sizes[kind].shapes {
                self.slots[slot].stacks.push(backend.reserve(*shape)?);
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// The stacks of a unit that is in a slot.
    pub fn of(&self, unit: usize) -> Option<&[Weights]> {
        self.slots.iter().find(|slot| slot.occupant == Some(unit)).map(|slot| &slot.stacks[..])
    }

    /// A slot for a unit of `kind` that none of the units `kept` is in.
    pub fn spare(&self, kind: usize, kept: &[usize]) -> Option<usize> {
        self.slots.iter().position(|slot| slot.kind == kind && !slot.occupant.is_some_and(|unit| kept.contains(&unit)))
    }

    /// Puts the matrices of all of a unit's stacks into a spare slot.
    pub fn fill(&mut self, index: usize, unit: usize, matrices: &[Matrix], backend: &mut dyn Backend) -> Result<()> {
        let slot = &mut self.slots[index];
        slot.occupant = None;
        for (stack, matrices) in by_stack(&slot.stacks, matrices) {
            backend.replace(stack, matrices)?;
        }
        slot.occupant = Some(unit);
        self.slots[index..].rotate_left(1);
        Ok(())
    }

    pub fn free(&self, backend: &mut dyn Backend) {
        self.slots.iter().flat_map(|slot| &slot.stacks).for_each(|stack| backend.unload(*stack));
    }
}

/// Each of `stacks` with its share of `matrices`.
pub(super) fn by_stack<'a>(
    stacks: &'a [Weights],
    mut matrices: &'a [Matrix],
) -> impl Iterator<Item = (Weights, &'a [Matrix])> {
    stacks.iter().map(move |stack| (*stack, matrices.split_off(..stack.count).expect("a unit has all its matrices")))
}
