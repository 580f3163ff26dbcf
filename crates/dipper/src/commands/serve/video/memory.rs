//! Divides the memory between the text model and the clips, once, so that neither ever has to give way.

use anyhow::{Result, ensure};
use dipper_server::RESERVED_BYTES;
use dipper_server::video::VideoModel;
use dipper_stream::plan::{Budget, GpuBudget, Size};

use super::Flags;
use super::order::CHECKING_BYTES;
use crate::hardware::{self, Budgets};
use crate::settings::Settings;
use crate::video::Studio;

pub struct Shares {
    /// The RAM of the whole process.
    pub total: u64,
    /// What a clip may use, while the server takes further orders.
    pub clips: Budget,
    has_text: bool,
}

impl Shares {
    /// Lowers the budgets in `for_text`, if there is a text model.
    pub fn divide(flags: &Flags, studio: &Studio, for_text: Option<&mut Settings>) -> Result<Self> {
        let Budgets { actual, nominal } = Budgets::of(&studio.settings, &studio.devices);
        let intake = VideoModel::RESERVED_BYTES + CHECKING_BYTES;
        let Some(for_text) = for_text else {
            let clips = Budget { overhead: actual.overhead + RESERVED_BYTES + intake, ..actual };
            return Self { total: actual.host, clips, has_text: false }.checked();
        };
        // The nominal sizes are the same at each start, and so is then the precision that the text model chooses.
        let total = actual.host.min(nominal.host);
        let host = share(flags.video_memory, total, "memory")?;
        for_text.memory = Some(Size(total - host));
        let mut gpu = actual.gpu;
        if let Some((gpu, nominal)) = gpu.as_mut().zip(nominal.gpu) {
            let total = gpu.bytes.min(nominal.bytes);
            // Where the two memories are one, they are divided alike.
            let usual = gpu.shared.then(|| Size((total as f64 * host as f64 / actual.host as f64) as u64));
            gpu.bytes = share(flags.video_gpu_memory.or(usual), total, "gpu-memory")?;
            for_text.gpu_memory = Some(Size(total - gpu.bytes));
        }
        // All that the process holds already is in the text model's plan.
        let overhead = hardware::growth(&studio.settings, hardware::gpu_kind(&studio.devices)) + intake;
        Self { total, clips: Budget { host, overhead, gpu }, has_text: true }.checked()
    }

    fn checked(self) -> Result<Self> {
        let (Budget { host, overhead, .. }, flag) = (self.clips, self.flag());
        ensure!(host > overhead, "clips have {}, and need over {}; raise {flag}", Size(host), Size(overhead));
        Ok(self)
    }

    /// The flag that gives clips more RAM.
    pub fn flag(&self) -> &'static str {
        if self.has_text { "--video-memory" } else { "--memory" }
    }

    /// Makes a plan's refusal name the flag that would help.
    pub fn explain(&self, mut error: dipper_video::Error) -> dipper_video::Error {
        if let dipper_video::Error::Plan { cause: dipper_stream::Error::Budget { flag, .. }, .. } = &mut error
            && self.has_text
        {
            *flag = if *flag == "--memory" { self.flag() } else { "--video-gpu-memory" };
        }
        error
    }
}

/// Other programs may have taken memory since the server started.
pub fn within_reach(budget: Budget, now: Budget) -> Budget {
    let gpu = budget.gpu.zip(now.gpu).map(|(gpu, now)| GpuBudget { bytes: gpu.bytes.min(now.bytes), ..gpu });
    Budget { host: budget.host.min(budget.overhead + now.host.saturating_sub(now.overhead)), gpu, ..budget }
}

fn share(named: Option<Size>, total: u64, flag: &str) -> Result<u64> {
    let bytes = named.map_or(total / 2, |Size(bytes)| bytes);
    ensure!(
        bytes < total,
        "--video-{flag} {} leaves the text model nothing of {}; lower it, or raise --{flag}",
        Size(bytes),
        Size(total)
    );
    Ok(bytes)
}
