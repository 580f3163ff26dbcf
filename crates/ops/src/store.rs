//! Buffers and weights in host memory, for the reference and the CPU back end.

use std::cell::{Ref, RefCell, RefMut};
use std::ops::{Index, IndexMut};

use bytemuck::Pod;

use crate::{Counters, Error, Matrix, Pages, Result, Tensor, Weights};

/// Things that handles refer to by number. Freed numbers are used again.
#[derive(Debug)]
pub struct Slots<T> {
    items: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { items: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Slots<T> {
    /// Stores `item` and returns its number.
    pub fn insert(&mut self, item: T) -> usize {
        let number = self.vacant.pop().unwrap_or_else(|| {
            self.items.push(None);
            self.items.len() - 1
        });
        self.items[number] = Some(item);
        number
    }

    /// Takes an item out.
    pub fn remove(&mut self, number: usize) -> T {
        self.vacant.push(number);
        self.items[number].take().expect("a handle is freed once")
    }
}

impl<T> Index<usize> for Slots<T> {
    type Output = T;

    fn index(&self, number: usize) -> &T {
        self.items[number].as_ref().expect("a handle is not used after it is freed")
    }
}

impl<T> IndexMut<usize> for Slots<T> {
    fn index_mut(&mut self, number: usize) -> &mut T {
        self.items[number].as_mut().expect("a handle is not used after it is freed")
    }
}

/// The memory of a back end that computes on the host.
#[derive(Debug, Default)]
pub struct Store {
    buffers: Slots<RefCell<Pages>>,
    stacks: Slots<Vec<Matrix>>,
    /// The back end's counters. The store counts what is held.
    pub counters: Counters,
}

impl Store {
    /// See [`Backend::allocate`](crate::Backend::allocate).
    pub fn allocate(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        let bytes = rows.saturating_mul(width).saturating_mul(size_of::<f32>());
        let buffer = self.buffers.insert(RefCell::new(Pages::new(bytes)?));
        self.counters.hold(bytes);
        Ok(Tensor::new(buffer, rows, width))
    }

    /// See [`Backend::free`](crate::Backend::free).
    pub fn free(&mut self, tensor: Tensor) {
        self.counters.release(self.buffers.remove(tensor.buffer()).into_inner().len());
    }

    /// See [`Backend::load`](crate::Backend::load).
    pub fn load(&mut self, matrices: &[Matrix]) -> Result<Weights> {
        let weights = Weights::describe(0, matrices)?;
        self.counters.hold(weights.count * weights.matrix_bytes());
        Ok(Weights { id: self.stacks.insert(matrices.to_vec()), ..weights })
    }

    /// See [`Backend::replace`](crate::Backend::replace).
    pub fn replace(&mut self, weights: Weights, matrices: &[Matrix]) -> Result<()> {
        weights.check_replacement(matrices)?;
        self.stacks[weights.id].clone_from_slice(matrices);
        Ok(())
    }

    /// See [`Backend::unload`](crate::Backend::unload).
    pub fn unload(&mut self, weights: Weights) {
        self.stacks.remove(weights.id);
        self.counters.release(weights.count * weights.matrix_bytes());
    }

    /// See [`Backend::write_words`](crate::Backend::write_words).
    pub fn write_words(&self, tensor: Tensor, words: &[u32]) -> Result<()> {
        check_length(tensor, words)?;
        self.get_mut(tensor).copy_from_slice(words);
        Ok(())
    }

    /// See [`Backend::read_words`](crate::Backend::read_words).
    pub fn read_words(&self, tensor: Tensor, words: &mut [u32]) -> Result<()> {
        check_length(tensor, words)?;
        words.copy_from_slice(&self.get(tensor));
        Ok(())
    }

    /// Borrows a tensor's values as `f32` or `u32`.
    pub fn get<T: Pod>(&self, tensor: Tensor) -> Ref<'_, [T]> {
        Ref::map(self.buffers[tensor.buffer()].borrow(), |pages| &bytemuck::cast_slice(pages)[tensor.range()])
    }

    /// Borrows a tensor's values for writing. Nothing else in its buffer may be borrowed meanwhile.
    pub fn get_mut<T: Pod>(&self, tensor: Tensor) -> RefMut<'_, [T]> {
        let pages = self.buffers[tensor.buffer()].borrow_mut();
        RefMut::map(pages, |pages| &mut bytemuck::cast_slice_mut(pages)[tensor.range()])
    }

    /// The matrices of a stack.
    pub fn matrices(&self, weights: Weights) -> &[Matrix] {
        &self.stacks[weights.id]
    }
}

fn check_length(tensor: Tensor, words: &[u32]) -> Result<()> {
    if tensor.size() == words.len() {
        Ok(())
    } else {
        Err(Error::Arguments(format!("{} values do not fill {tensor:?}", words.len())))
    }
}
