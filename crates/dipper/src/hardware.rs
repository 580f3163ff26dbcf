//! Opens the devices that the flags ask for, and says how much memory a plan may use on them.

use anyhow::{Result, bail};
use dipper_cpu::Cpu;
use dipper_gpu::{Gpu, Request};
use dipper_ops::{Backend, DeviceKind};
use dipper_stream::plan::{Budget, GpuBudget, Size};
use dipper_stream::system::{Memory, resident_bytes, return_freed_memory};
use dipper_stream::{Devices, Side};

use crate::console::note;
use crate::settings::{DeviceChoice, Settings};

/// What the process comes to hold after the plan is made, besides the model and the back ends' buffers: more of its
/// code, the readers' stacks, the caches' tables, the sampler.
const GROWTH: u64 = 12 << 20;
/// What a GPU's driver takes of the host's memory as it compiles kernels and records work.
const DRIVER_GROWTH: u64 = 192 << 20;
/// What is assumed of a GPU whose driver does not tell.
const UNKNOWN_GPU_MEMORY: u64 = 4 << 30;

/// The GPU that the flags ask for. Under `auto` there may be none; one that is named opens or fails.
pub fn open_gpu(settings: &Settings) -> Result<Option<Gpu>> {
    open_gpu_with(settings, false)
}

/// The same, and if `portable`, with only the kernels that every device has.
pub fn open_gpu_with(settings: &Settings, portable: bool) -> Result<Option<Gpu>> {
    let open = |kind: Option<DeviceKind>| {
        Gpu::open(
            settings.backend_options(),
            Request { kind, allow_software: kind.is_some(), copy_weights: false, portable },
        )
    };
    Ok(match settings.device {
        DeviceChoice::Cpu => None,
        DeviceChoice::Metal => Some(open(Some(DeviceKind::Metal))?),
        DeviceChoice::Vulkan => Some(open(Some(DeviceKind::Vulkan))?),
        DeviceChoice::Cuda => {
            bail!("--device cuda: this version has no CUDA back end; NVIDIA cards run with --device vulkan")
        }
        DeviceChoice::Auto => open(None).inspect_err(|reason| note(format_args!("no GPU is used: {reason}"))).ok(),
    })
}

/// The CPU, beside `gpu`.
pub fn devices(settings: &Settings, gpu: Option<impl Backend + 'static>) -> Result<Devices> {
    let cpu = Box::new(Cpu::new(settings.backend_options(), settings.threads())?);
    Ok(Devices { cpu, gpu: gpu.map(|gpu| Box::new(gpu) as Box<dyn Backend>) })
}

/// The device that does the most: the GPU if there is one.
pub fn main_side(devices: &Devices) -> Side {
    if devices.gpu.is_some() { Side::Gpu } else { Side::Cpu }
}

/// The memory that a plan may use.
#[derive(Clone, Copy, Debug)]
pub struct Budgets {
    /// What can be had now.
    pub actual: Budget,
    /// What the machine has when it is idle. It depends on nothing but the hardware and the flags.
    pub nominal: Budget,
}

impl Budgets {
    /// The budgets of this machine, within the flags.
    pub fn of(settings: &Settings, devices: &Devices) -> Self {
        return_freed_memory();
        let (memory, resident) = (Memory::now(), resident_bytes());
        let within_reach = memory.available + resident;
        let host = match settings.memory {
            Some(Size(asked)) if asked > within_reach => {
                note(format_args!("--memory {} is more than is available; using {}", Size(asked), Size(within_reach)));
                within_reach
            }
            Some(Size(asked)) => asked,
            // The rest is left to the system and to other programs, since paging costs more than any cache gains.
            None => within_reach / 10 * 9,
        };
        let gpu = |is_nominal: bool| {
            let backend = devices.gpu.as_ref()?;
            let device = backend.device();
            let known =
                device.memory.map(|memory| if is_nominal { memory.installed / 8 * 7 } else { memory.free / 16 * 15 });
            let unknown = if device.shares_host_memory { memory.installed } else { UNKNOWN_GPU_MEMORY };
            let bytes =
                settings.gpu_memory.map_or(known.unwrap_or(unknown), |Size(asked)| asked.min(known.unwrap_or(asked)));
            Some(GpuBudget { largest_tensor: device.largest_tensor, ..gpu_budget(bytes, device.shares_host_memory) })
        };
        let nominal_host = settings.memory.map_or(memory.installed / 10 * 8, |Size(asked)| asked.min(memory.installed));
        Self {
            actual: Budget { host, overhead: resident + growth(settings, devices.gpu.is_some()), gpu: gpu(false) },
            nominal: Budget { host: nominal_host, overhead: growth(settings, devices.gpu.is_some()), gpu: gpu(true) },
        }
    }
}

/// The budget of a GPU with `bytes` of memory.
pub fn gpu_budget(bytes: u64, shared: bool) -> GpuBudget {
    GpuBudget { bytes, overhead: dipper_gpu::RESERVED_DEVICE_BYTES as u64, shared, largest_tensor: 1 << 31 }
}

/// What the process will hold besides the model and besides what it holds now.
pub fn growth(settings: &Settings, has_gpu: bool) -> u64 {
    let buffers =
        dipper_cpu::scratch_bytes(settings.threads()) + settings.mirror.len() * dipper_disk::Disk::BYTES_PER_MIRROR;
    GROWTH + buffers as u64 + if has_gpu { DRIVER_GROWTH + dipper_gpu::STAGING_BYTES as u64 } else { 0 }
}
