//! Random weights for benchmarks at a size that no memory holds.
//!
//! All layers take their matrices from the same few gigabytes of RAM, which are quick to make and to pin. A GPU still
//! gets a copy of its own for each layer, except of the experts: those are one stack, which every layer draws from.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use dipper_ops::{Format, Matrix, PANEL, Pages};

use crate::plan::PAGE;
use crate::{Library, Precision, Result, Source, StackSpec, Unit, source};

/// The distinct matrices of a stack. For Kimi K3's experts they come to 4.5 GB, far beyond any processor's cache.
const DISTINCT: usize = 256;
/// The rows that a thread makes at a time.
const BLOCK_ROWS: usize = 64 * PANEL;

/// What matrices that share their bytes have in common: the name without a layer's number, the cut and the index.
type Kind = (String, [usize; 4]);

/// The matrices of [`Source::Pooled`]. It is empty until the model is loaded.
#[derive(Default)]
pub struct Pool {
    pub(crate) memory: Bytes,
    matrices: HashMap<Kind, Matrix>,
}

fn kind(stack: &StackSpec, index: usize) -> Kind {
    let name = stack.name.split('.').filter(|part| part.parse::<usize>().is_err()).collect();
    (name, [stack.first_row, stack.rows(), stack.columns(), index % DISTINCT])
}

fn room((_, [_, rows, columns, _]): &Kind, format: Format) -> usize {
    format.bytes(*rows, *columns).next_multiple_of(PAGE as usize)
}

impl Pool {
    fn new(kinds: BTreeMap<Kind, Format>, threads: usize) -> Result<Self> {
        let mut pages = Pages::dense(kinds.iter().map(|(kind, format)| room(kind, *format)).sum())?;
        let (mut rest, mut blocks) = (&mut pages[..], Vec::new());
        for (kind @ &(_, [_, rows, columns, _]), &format) in &kinds {
            let bytes = rest.split_off_mut(..room(kind, format)).expect("the pages were sized for these matrices");
            let (codes, scales) = bytes[..format.bytes(rows, columns)].split_at_mut(format.code_bytes(rows, columns));
            let mut scales = scales.chunks_mut(format.scale_bytes(BLOCK_ROWS, columns).max(1));
            for (first, codes) in
                (0..).step_by(BLOCK_ROWS).zip(codes.chunks_mut(format.code_bytes(BLOCK_ROWS, columns)))
            {
                let (shape, seed) = ([BLOCK_ROWS.min(rows - first), columns], source::seed((kind, first)));
                blocks.push((format, shape, seed, codes, scales.next().unwrap_or_default()));
            }
        }
        let blocks = Mutex::new(blocks);
        let next = || blocks.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let work = || -> Result<()> {
            while let Some((format, [rows, columns], seed, codes, scales)) = next() {
                let block = Matrix::random(format, rows, columns, seed)?;
                codes.copy_from_slice(block.codes());
                scales.copy_from_slice(block.scales());
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let workers: Vec<_> = (0..threads.max(1)).map(|_| scope.spawn(work)).collect();
            workers.into_iter().try_for_each(|worker| worker.join().expect("making random bytes does not panic"))
        })?;

        let mut pool = Self { memory: pages.freeze(), matrices: HashMap::new() };
        let mut rest = pool.memory.clone();
        for (kind @ &(_, [_, rows, columns, _]), &format) in &kinds {
            let bytes = rest.split_to(room(kind, format)).slice(..format.bytes(rows, columns));
            pool.matrices.insert(kind.clone(), Matrix::from_joined(format, rows, columns, bytes)?);
        }
        Ok(pool)
    }

    pub(crate) fn matrix(&self, stack: &StackSpec, index: usize) -> Matrix {
        self.matrices[&kind(stack, index)].clone()
    }

    /// An expert of a unit. Layers with the same router choose alike, so each numbers the pool from another start.
    pub(crate) fn expert(&self, unit: &Unit, layer: usize, id: usize) -> Option<[Matrix; 3]> {
        Some(unit.experts.as_ref()?.each_ref().map(|stack| self.matrix(stack, (id + 37 * layer) % stack.count)))
    }
}

impl Library {
    pub(crate) fn pool(&self) -> Option<&Pool> {
        if let Source::Pooled(pool) = &self.source { Some(pool) } else { None }
    }

    /// The distinct matrices of a pool.
    fn kinds(&self, precision: Precision) -> Result<BTreeMap<Kind, Format>> {
        let units = self.units.iter().filter(|_| self.pool().is_some());
        let stacks = units.flat_map(|unit| unit.stacks.iter().chain(unit.experts.iter().flatten()));
        let matrices = stacks.flat_map(|stack| stack.matrices().take(DISTINCT));
        matrices.map(|(stack, index)| Ok((kind(stack, index), self.format(stack, precision)?))).collect()
    }

    /// The most RAM that the pool takes, if there is one.
    pub(crate) fn pool_bytes(&self, precision: Precision) -> Result<u64> {
        Ok(self.kinds(precision)?.iter().map(|(kind, format)| room(kind, *format) as u64).sum())
    }

    /// Makes the pool's matrices, if there is one.
    pub(crate) fn fill_pool(&mut self, precision: Precision, threads: usize) -> Result<()> {
        let kinds = self.kinds(precision)?;
        if let Source::Pooled(pool) = &mut self.source {
            *pool = Pool::new(kinds, threads)?;
        }
        Ok(())
    }
}
