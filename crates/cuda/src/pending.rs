//! The operations of small steps wait here until the host needs something, so that they can be fused and replayed.

use dipper_ops::{Operation, Result};

use crate::operations::vector::MOST_TOKENS;
use crate::{Cuda, fusion};

/// More than a token of any model has, and few enough that the device is never idle for long.
const MOST_PENDING: usize = 16_384;

impl Cuda {
    /// Takes an operation that has been checked.
    pub(crate) fn accept(&mut self, operation: &Operation) -> Result<()> {
        if !self.can_wait(operation) {
            self.settle()?;
            return self.execute(operation);
        }
        if self.pending.len() == MOST_PENDING {
            self.settle()?;
        }
        self.pending.push(*operation);
        Ok(())
    }

    /// Whether an operation is a small step's, and needs nothing of the stream but launches. A stack that is refilled
    /// needs events there, and so do timings.
    fn can_wait(&self, operation: &Operation) -> bool {
        let (rows, stacks): (_, &[_]) = match operation {
            Operation::Add(add) => (add.target, &[]),
            Operation::Attention(attention) => (attention.query, &[]),
            Operation::Clamp(clamp) => (clamp.target, &[]),
            Operation::Clear(clear) => (clear.target, &[]),
            Operation::Combine(combine) => (combine.output, &[]),
            Operation::Duplicate(duplicate) => (duplicate.output, &[]),
            Operation::Embed(embed) => (embed.output, &[embed.table]),
            Operation::Experts(experts) => (experts.input, &[experts.gate, experts.up, experts.down]),
            Operation::Gate(gate) => (gate.target, &[]),
            Operation::GatedLinear(gated) => (gated.input, &[gated.gate, gated.up]),
            Operation::HeadLinear(heads) => (heads.input, &[heads.weights]),
            Operation::IndexKeys(keys) => (keys.input, &[]),
            Operation::IndexScores(scores) => (scores.query, &[]),
            Operation::Kda(kda) => (kda.output, &[]),
            Operation::Linear(linear) => (linear.input, &[linear.weights]),
            // Its rows may be the heads of a few tokens.
            Operation::Norm(_) => return !self.options.profile,
            Operation::ResidualMix(mix) => (mix.output, &[]),
            Operation::Rotate(rotate) => (rotate.target, &[]),
            Operation::Route(route) => (route.logits, &[]),
            Operation::Select(select) => (select.scores, &[]),
            Operation::SparseAttention(sparse) => (sparse.query, &[]),
            _ => return false,
        };
        !self.options.profile
            && rows.rows() <= MOST_TOKENS
            && !stacks.iter().any(|weights| self.stacks.is_refilled(*weights))
    }

    /// Readies the calling thread for work that must follow all operations recorded so far.
    pub(crate) fn settle(&mut self) -> Result<()> {
        if let Some(failure) = self.failure.take() {
            // What waits may name tensors that have been freed since.
            self.pending.clear();
            return Err(failure);
        }
        self.context.enter()?;
        if self.pending.is_empty() {
            return Ok(());
        }
        let mut pending = std::mem::take(&mut self.pending);
        let outcome = self.launch_together(|cuda| cuda.execute_all(&mut pending));
        pending.clear();
        self.pending = pending;
        outcome
    }

    /// [`settle`](Self::settle) for a call that cannot fail. The next one that can tells.
    pub(crate) fn settle_quietly(&mut self) {
        self.failure = self.settle().err();
    }

    fn execute_all(&mut self, mut operations: &mut [Operation]) -> Result<()> {
        while !operations.is_empty() {
            let count = match fusion::launch_first(self, operations)? {
                Some(count) => {
                    operations[..count].iter().for_each(|operation| self.counters.count(operation));
                    count
                }
                None => self.execute(&operations[0]).map(|()| 1)?,
            };
            operations = &mut operations[count..];
        }
        Ok(())
    }
}
