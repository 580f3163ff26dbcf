//! The interface between a model and a device.

use bytes::Bytes;

use crate::{Counters, Matrix, Operation, Result, Tensor, Weights};

/// A device that runs operations.
///
/// Calls take effect in the order in which they are made, but a back end may only record them: nothing waits for the
/// device except [`read`](Self::read) and [`finish`](Self::finish). Several back ends can be open and busy at once;
/// handles belong to the one that made them.
pub trait Backend: Send {
    /// What this back end runs on.
    fn device(&self) -> &Device;

    /// Makes a buffer of zeros.
    fn allocate(&mut self, rows: usize, width: usize) -> Result<Tensor>;

    /// Frees the buffer that `tensor` lies in, once the operations recorded so far are done with it.
    fn free(&mut self, tensor: Tensor);

    /// Takes a stack of matrices. A device that shares the host's memory keeps the bytes and copies nothing.
    fn load(&mut self, matrices: &[Matrix]) -> Result<Weights>;

    /// Puts other matrices of the same shape and format in a stack's place, allocating nothing. Operations recorded
    /// earlier still see the old ones. The back end holds on to the bytes only while it needs them.
    fn replace(&mut self, weights: Weights, matrices: &[Matrix]) -> Result<()>;

    /// Frees a stack, once the operations recorded so far are done with it.
    fn unload(&mut self, weights: Weights);

    /// Announces page-aligned memory that matrices will come from again and again, so that the device can read it where
    /// it lies. Returns whether it will; if not, such matrices pass through a staging buffer like any other.
    fn pin(&mut self, _memory: &Bytes) -> bool {
        false
    }

    /// Fills `tensor`.
    fn write_words(&mut self, tensor: Tensor, words: &[u32]) -> Result<()>;

    /// Records an operation.
    fn run(&mut self, operation: &Operation) -> Result<()>;

    /// Starts what has been recorded, without waiting for it.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// Waits for everything recorded.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// Waits for everything recorded, then copies `tensor` to the host.
    fn read_words(&mut self, tensor: Tensor, words: &mut [u32]) -> Result<()>;

    /// What the back end has done. Times cover finished work only.
    fn counters(&mut self) -> &mut Counters;
}

impl dyn Backend + '_ {
    /// Records an operation, given by its arguments.
    pub fn record(&mut self, arguments: impl Into<Operation>) -> Result<()> {
        self.run(&arguments.into())
    }

    /// Fills `tensor` with numbers.
    pub fn write(&mut self, tensor: Tensor, values: &[f32]) -> Result<()> {
        self.write_words(tensor, bytemuck::cast_slice(values))
    }

    /// Waits for everything recorded, then copies the numbers of `tensor` to the host.
    pub fn read(&mut self, tensor: Tensor, values: &mut [f32]) -> Result<()> {
        self.read_words(tensor, bytemuck::cast_slice_mut(values))
    }

    /// [`read`](Self::read) into a new vector.
    pub fn fetch(&mut self, tensor: Tensor) -> Result<Vec<f32>> {
        let mut values = vec![0.0; tensor.size()];
        self.read(tensor, &mut values)?;
        Ok(values)
    }
}

/// The interface through which a device is driven.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// The host's processor.
    Cpu,
    /// An Apple GPU.
    Metal,
    /// Any other GPU.
    Vulkan,
}

impl DeviceKind {
    /// The name that `--device` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Metal => "metal",
            Self::Vulkan => "vulkan",
        }
    }
}

/// A description of an open device.
#[derive(Clone, Debug)]
pub struct Device {
    /// How it is driven.
    pub kind: DeviceKind,
    /// Its name and the kernels in use, for people.
    pub description: String,
    /// Whether what it holds comes out of the host's memory.
    pub shares_host_memory: bool,
    /// Whether it reads weights where they lie in a mapped file, once that has been given to [`Backend::pin`].
    pub reads_mapped_files: bool,
    /// Its own memory, where the driver tells.
    pub memory: Option<DeviceMemory>,
    /// The largest tensor that its kernels can address, in bytes.
    pub largest_tensor: u64,
    /// Whether [`Arithmetic::Exact`] gives the reference's very bits, and not only its order of operations.
    pub bit_exact: bool,
}

impl Device {
    /// The host's processor.
    pub fn host(description: String) -> Self {
        Self {
            kind: DeviceKind::Cpu,
            description,
            shares_host_memory: true,
            reads_mapped_files: true,
            memory: None,
            largest_tensor: u64::MAX,
            bit_exact: true,
        }
    }
}

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    /// What it can hold when no other program uses it.
    pub installed: u64,
    /// What is free now.
    pub free: u64,
}

/// How closely a back end must follow the references.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Arithmetic {
    /// `f32` in the references' order. No bit depends on threads, on the number of rows in a call, or on how
    /// experts are divided between calls.
    #[default]
    Exact,
    /// Sums in any order, and activations rounded to 8 bits in groups where they meet quantised weights.
    Fast,
}

/// The settings that a back end is opened with.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// How closely to follow the references.
    pub arithmetic: Arithmetic,
    /// Operations, by [`Operation::NAMES`], to run in their unfused and portable form.
    pub plain: Vec<String>,
    /// Whether to time every operation, which slows a GPU down.
    pub profile: bool,
}

impl Options {
    /// Whether `operation` must run in its plain form.
    pub fn is_plain(&self, operation: &Operation) -> bool {
        self.plain.iter().any(|name| name == operation.name())
    }
}
