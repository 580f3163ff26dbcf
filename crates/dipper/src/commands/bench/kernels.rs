//! `dipper bench kernels`: the trials of a Metal or Vulkan device's optional kernels.

use anyhow::Result;
use dipper_gpu::Trial;
use dipper_ops::Backend;
use serde_json::json;

use crate::console::{note, print};
use crate::hardware;
use crate::settings::Settings;

pub fn run(settings: &Settings) -> Result<()> {
    let gpu = hardware::open_metal_or_vulkan(settings)?;
    let ([vectors, rows, columns], device) = (gpu.trial_shape(), &gpu.device().description);
    let teraflops = |trial: &Trial| {
        trial.seconds.as_ref().ok().map(|both| both.map(|seconds| 2e-12 * (vectors * rows * columns) as f64 / seconds))
    };
    if settings.json {
        let describe = |trial: &Trial| {
            let [without, with] = teraflops(trial).map_or([None; 2], |both| both.map(Some));
            json!({ "name": trial.name, "refusal": trial.refusal(), "teraflops": with, "teraflops_without": without })
        };
        return Ok(print(
            json!({ "device": device, "kernels": gpu.trials().iter().map(describe).collect::<Vec<_>>() }),
        )?);
    }
    note(format_args!("{vectors} vectors by [{rows}, {columns}], on {device}"));
    if gpu.trials().is_empty() {
        print("there are no optional kernels for this device and precision")?;
    }
    for trial in gpu.trials() {
        let verdict = trial.refusal().map_or("used".into(), |reason| format!("not used, since {reason}"));
        let rates = teraflops(trial)
            .map(|[without, with]| format!("match the reference, {with:.1} TFLOP/s against {without:.1} without; "));
        print(format_args!("{}: {}{verdict}", trial.name, rates.unwrap_or_default()))?;
    }
    Ok(())
}
