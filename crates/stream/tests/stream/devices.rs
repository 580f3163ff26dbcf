//! Stand-ins for GPUs, which keep the host's bytes for as long as the contract lets them.

use bytes::Bytes;
use dipper_ops::{Backend, Counters, Device, DeviceKind, Mark, Matrix, Operation, Reference, Result, Tensor, Weights};

/// The reference, behaving as a card with memory of its own or as a GPU that reads the host's.
pub struct Lagging {
    reference: Reference,
    device: Device,
    /// The matrices of each stack that is read in place.
    in_place: Vec<(Weights, Vec<Matrix>)>,
    /// Bytes that unfinished work reads, with the mark after which it is done.
    held: Vec<(u64, Vec<Matrix>)>,
    pub pinned: Vec<Bytes>,
    /// The marks made, the last one waited for, and the calls to `finish`.
    pub marks: u64,
    pub reached: u64,
    pub finishes: usize,
    /// The bytes that were copied from memory that was not pinned.
    pub staged: usize,
}

impl Lagging {
    pub fn new(shared: bool) -> Self {
        let host = Device::host("stand-in".into());
        Self {
            reference: Reference::default(),
            device: Device { kind: DeviceKind::Vulkan, shares_host_memory: shared, reads_mapped_files: shared, ..host },
            in_place: Vec::new(),
            held: Vec::new(),
            pinned: Vec::new(),
            marks: 0,
            reached: 0,
            finishes: 0,
            staged: 0,
        }
    }

    fn copied(&mut self, matrices: &[Matrix]) -> Vec<Matrix> {
        self.held.push((self.marks + 1, matrices.to_vec()));
        let copy = |matrix: &Matrix| {
            let bytes = [matrix.codes().as_ref(), matrix.scales()].concat();
            let is_pinned = self.pinned.iter().any(|memory| memory.as_ptr_range().contains(&matrix.codes().as_ptr()));
            self.staged += if is_pinned { 0 } else { bytes.len() };
            self.reference.counters().bytes_to_device += bytes.len() as u64;
            Matrix::from_joined(matrix.format(), matrix.rows(), matrix.columns(), bytes.into()).unwrap()
        };
        matrices.iter().map(copy).collect()
    }
}

impl Backend for Lagging {
    fn device(&self) -> &Device {
        &self.device
    }

    fn allocate(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        self.reference.allocate(rows, width)
    }

    fn free(&mut self, tensor: Tensor) {
        self.reference.free(tensor);
    }

    fn load(&mut self, matrices: &[Matrix]) -> Result<Weights> {
        if self.device.shares_host_memory {
            return self.reference.load(matrices).inspect(|weights| self.in_place.push((*weights, matrices.to_vec())));
        }
        let copies = self.copied(matrices);
        self.reference.load(&copies)
    }

    fn reserve(&mut self, like: Weights) -> Result<Weights> {
        self.reference.reserve(like)
    }

    fn replace(&mut self, weights: Weights, matrices: &[Matrix]) -> Result<()> {
        let copies = self.copied(matrices);
        self.reference.replace(weights, &copies)
    }

    fn unload(&mut self, weights: Weights) {
        let retired = self.in_place.extract_if(.., |(other, _)| *other == weights);
        self.held.extend(retired.map(|(_, matrices)| (self.marks + 1, matrices)));
        self.reference.unload(weights);
    }

    fn pin(&mut self, memory: &Bytes) -> bool {
        self.pinned.push(memory.clone());
        true
    }

    fn unpin(&mut self, memory: &Bytes) -> Result<()> {
        self.pinned.retain(|other| other.as_ptr_range() != memory.as_ptr_range());
        Ok(())
    }

    fn write_words(&mut self, tensor: Tensor, words: &[u32]) -> Result<()> {
        self.reference.write_words(tensor, words)
    }

    fn run(&mut self, operation: &Operation) -> Result<()> {
        self.reference.run(operation)
    }

    fn mark(&mut self) -> Result<Mark> {
        self.marks += 1;
        Ok(Mark(self.marks))
    }

    fn wait(&mut self, mark: Mark) -> Result<()> {
        self.reached = self.reached.max(mark.0);
        // A mark says nothing of a card's copies.
        self.held.retain(|(after, _)| *after > mark.0 || !self.device.shares_host_memory);
        Ok(())
    }

    fn finish_copies(&mut self) -> Result<()> {
        self.held.retain(|_| self.device.shares_host_memory);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.finishes += 1;
        self.held.clear();
        Ok(())
    }

    fn read_words(&mut self, tensor: Tensor, words: &mut [u32]) -> Result<()> {
        self.reference.read_words(tensor, words)
    }

    fn counters(&mut self) -> &mut Counters {
        self.reference.counters()
    }
}
