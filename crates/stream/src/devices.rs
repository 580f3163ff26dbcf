//! The back ends that work on one model together.

use dipper_ops::Backend;

/// One of the two devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The host's processor.
    Cpu,
    /// The GPU.
    Gpu,
}

/// The CPU, and a GPU if one is used.
pub struct Devices {
    /// It runs whatever the GPU does not.
    pub cpu: Box<dyn Backend>,
    /// A plan names it only if it is here.
    pub gpu: Option<Box<dyn Backend>>,
}

impl Devices {
    /// The back end of a side that the plan names, and the CPU's if that is another.
    pub fn with_helper(&mut self, side: Side) -> (&mut dyn Backend, Option<&mut dyn Backend>) {
        match (side, self.gpu.as_deref_mut()) {
            (Side::Cpu, _) => (self.cpu.as_mut(), None),
            (Side::Gpu, gpu) => (gpu.expect("the plan was made for these devices"), Some(self.cpu.as_mut())),
        }
    }

    /// The back end of a side that the plan names.
    pub fn on(&mut self, side: Side) -> &mut dyn Backend {
        self.with_helper(side).0
    }
}
