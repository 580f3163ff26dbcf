//! What the commands that run H3 share: their flags, their device, and their report.

pub mod flags;
pub mod profile;
pub mod sample;

use std::sync::atomic::AtomicBool;

use anyhow::{Result, bail};
use dipper_ops::Backend;
use dipper_stream::plan::{Budget, Size};
use dipper_stream::{Devices, Precision};
use dipper_video::{Itinerary, Model, Phase, Runner};

use crate::console::note;
use crate::engine::load_options;
use crate::hardware::{self, Budgets};
use crate::settings::Settings;

/// The precision that was named, or else `native`.
pub fn precision(settings: &Settings) -> Result<Precision> {
    match settings.named_precision().unwrap_or(Precision::Native) {
        precision @ (Precision::Exact | Precision::Native) => Ok(precision),
        other => bail!("--precision {} is for text; video runs in native or exact", other.name()),
    }
}

/// The one device that all phases run on.
pub struct Studio {
    pub devices: Devices,
    pub precision: Precision,
    settings: Settings,
}

impl Studio {
    /// Opens the device that the flags ask for.
    pub fn open(settings: &Settings) -> Result<Self> {
        let precision = precision(settings)?;
        Ok(Self {
            devices: hardware::devices(settings, hardware::open_gpu(settings)?)?,
            precision,
            settings: settings.clone(),
        })
    }

    pub fn backend(&mut self) -> &mut dyn Backend {
        self.devices.on(hardware::main_side(&self.devices))
    }

    /// What can be had beside all that the process holds now.
    pub fn budget(&self) -> Budget {
        Budgets::of(&self.settings, &self.devices).actual
    }

    /// Checks and plans the phases, and says where they will run and in how much memory.
    pub fn plan(&mut self, model: &Model, phases: &[Phase]) -> Result<Itinerary> {
        let itinerary =
            Itinerary::plan(&model.folder, phases, self.precision, self.budget(), self.settings.gpu_layers)?;
        let ([host, gpu], precision) = (itinerary.peak_bytes(), self.precision.name());
        let on_gpu = if gpu > 0 { format!(" and {} on the GPU", Size(gpu)) } else { String::new() };
        let device = self.backend().device();
        let (kind, description) = (device.kind.name(), &device.description);
        note(format_args!("MiniMax H3 on {kind} ({description}), {precision}, at most {} of RAM{on_gpu}", Size(host)));
        Ok(itinerary)
    }

    /// A runner that goes on until `stop` is set.
    pub fn runner<'a>(&'a mut self, stop: &'a AtomicBool) -> Runner<'a> {
        let (options, plain) = (load_options(&self.settings), self.settings.plain.clone());
        Runner { backend: self.backend(), options, plain, stop, probe: None, reports: Vec::new() }
    }
}
