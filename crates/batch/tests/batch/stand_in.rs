//! A second CPU back end that copies what it is given, as a card does, and fails when it is told to.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dipper_cpu::Cpu;
use dipper_ops::{Backend, Counters, Device, DeviceKind, Error, Matrix, Operation, Options, Result, Tensor, Weights};

/// Counts calls down. The call that finds it at 1 fails, and at 0 it rests.
pub type Fuse = Arc<AtomicUsize>;

pub struct StandIn {
    cpu: Cpu,
    device: Device,
    fuse: Fuse,
}

impl StandIn {
    pub fn new(options: Options, fuse: Fuse) -> Self {
        let cpu = Cpu::new(options, 1).unwrap();
        let device = Device { kind: DeviceKind::Vulkan, shares_host_memory: false, ..cpu.device().clone() };
        Self { cpu, device, fuse }
    }

    fn spend(&mut self) -> Result<&mut Cpu> {
        match self.fuse.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |calls| calls.checked_sub(1)) {
            Ok(1) => Err(Error::Failed("injected fault".into())),
            _ => Ok(&mut self.cpu),
        }
    }
}

fn copied(matrices: &[Matrix]) -> Vec<Matrix> {
    let copy = |matrix: &Matrix| {
        let bytes = [matrix.codes().as_ref(), matrix.scales()].concat();
        Matrix::from_joined(matrix.format(), matrix.rows(), matrix.columns(), bytes.into()).unwrap()
    };
    matrices.iter().map(copy).collect()
}

impl Backend for StandIn {
    fn device(&self) -> &Device {
        &self.device
    }
    fn allocate(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        self.spend()?.allocate(rows, width)
    }
    fn free(&mut self, tensor: Tensor) {
        self.cpu.free(tensor);
    }
    fn load(&mut self, matrices: &[Matrix]) -> Result<Weights> {
        self.spend()?.load(&copied(matrices))
    }
    fn replace(&mut self, weights: Weights, matrices: &[Matrix]) -> Result<()> {
        self.spend()?.replace(weights, &copied(matrices))
    }
    fn unload(&mut self, weights: Weights) {
        self.cpu.unload(weights);
    }
    fn write_words(&mut self, tensor: Tensor, words: &[u32]) -> Result<()> {
        self.spend()?.write_words(tensor, words)
    }
    fn run(&mut self, operation: &Operation) -> Result<()> {
        self.spend()?.run(operation)
    }
    fn read_words(&mut self, tensor: Tensor, words: &mut [u32]) -> Result<()> {
        self.spend()?.read_words(tensor, words)
    }
    fn counters(&mut self) -> &mut Counters {
        self.cpu.counters()
    }
}
