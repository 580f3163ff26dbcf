//! Sets a model's prefill and decode beside what the machine allows, measured in the same run.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use dipper_text::{Architecture, Model};
use serde::Serialize;

use crate::commands::plan::rates;
use crate::profile::{Phase, ratio};

/// How long the disk's rate is measured.
const DISK_SECONDS: f64 = 2.0;

/// The rates of the ways by which experts came, in bytes a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ceilings {
    link: Option<f64>,
    disk: Option<f64>,
}

impl Ceilings {
    /// Measures those that were used in `phases`. The disk is that of the largest shard in `folder`.
    pub fn measure(model: &mut Model, phases: &[&Phase], folder: Option<&Path>) -> Result<Self> {
        let traffic = || phases.iter().filter_map(|phase| phase.streaming.as_ref());
        let gpu = model.devices().gpu.as_mut().filter(|_| traffic().any(|traffic| traffic.copied_bytes > 0));
        let link = gpu.map(|gpu| rates::of_link(gpu.as_mut())).transpose()?;
        let folder = folder.filter(|_| traffic().any(|traffic| traffic.missed_bytes > 0));
        let files = folder.map(Path::read_dir).transpose()?.into_iter().flatten().flatten().map(|file| file.path());
        let shards = files.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
        let largest = shards.max_by_key(|shard| shard.metadata().map_or(0, |about| about.len()));
        let disk = largest.map(|shard| dipper_disk::measure(&shard, DISK_SECONDS)).transpose()?;
        // A drive's rate wanders, and it can do at least what it did while it was busy in the runs.
        let seen = traffic().map(|traffic| ratio(traffic.bytes_read as f64, traffic.disk_busy_seconds));
        Ok(Self { link, disk: disk.map(|rate| seen.fold(rate, f64::max)) })
    }

    /// How a phase used them.
    pub fn beside(&self, phase: &Phase) -> Uses {
        let Some(traffic) = &phase.streaming else { return Uses::default() };
        let way = |rate: Option<f64>, bytes: u64| {
            let bytes_per_second = rate.filter(|_| bytes > 0)?;
            let seconds = bytes as f64 / bytes_per_second;
            Some(Way { bytes, bytes_per_second, seconds, share: seconds / phase.seconds })
        };
        Uses {
            link: way(self.link, traffic.copied_bytes),
            disk: way(self.disk, traffic.missed_bytes),
            cpu_share: ratio(traffic.computed_by_cpu as f64, traffic.expert_requests as f64),
        }
    }
}

/// The needed experts that came one way, the time that they take at its rate, and that time's share of the phase.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Way {
    bytes: u64,
    bytes_per_second: f64,
    pub seconds: f64,
    share: f64,
}

/// How the experts of one phase came.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Uses {
    pub link: Option<Way>,
    disk: Option<Way>,
    /// The share of them that the CPU computed for layers on the GPU.
    cpu_share: f64,
}

/// A line for each way, after a line break.
impl fmt::Display for Uses {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (name, way) in [("link", self.link), ("disk", self.disk)] {
            if let Some(Way { bytes, bytes_per_second, seconds, share }) = way {
                let (gigabytes, rate, percent) = (bytes as f64 / 1e9, bytes_per_second / 1e9, 100.0 * share);
                write!(out, "\n  {name}: {gigabytes:.2} GB of needed experts, {seconds:.3} s at its {rate:.2} GB/s")?;
                write!(out, ": {percent:.0}% of that rate")?;
            }
        }
        if self.cpu_share > 0.0 {
            write!(out, "\n  the CPU computed {:.0}% of the experts", 100.0 * self.cpu_share)?;
        }
        Ok(())
    }
}

/// The floating-point operations in the layers' products with weights, for one token.
pub fn operations_per_token(architecture: &Architecture) -> f64 {
    2.0 * (0..architecture.layer_count()).flat_map(|layer| architecture.multiply_adds(layer)).sum::<u64>() as f64
}
