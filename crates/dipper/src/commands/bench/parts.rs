//! Benchmarks of single parts: kernels, the disk reader and the cache's policy.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dipper_ops::cases::{self, Size};
use dipper_stream::experts::{HitRates, replay};
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::console::{note, print};
use crate::hardware;
use crate::settings::Settings;

pub fn operations(filter: &str, settings: &Settings) -> Result<()> {
    let mut table = cases::table(settings.backend_options().arithmetic);
    table.retain(|case| case.size == Size::Real && case.name.to_lowercase().contains(&filter.to_lowercase()));
    ensure!(!table.is_empty(), "no case has `{filter}` in its name; leave it out to see them all");
    let mut devices = hardware::devices(settings, hardware::open_gpu(settings)?)?;
    let backend = devices.on(hardware::main_side(&devices));
    note(format_args!("{} ({})", backend.device().kind.name(), backend.device().description));
    table.retain(|case| case.suits(backend.device()));
    let mut rows = Vec::new();
    for case in table {
        let timing = case.time(backend, 0.2)?;
        if !settings.json {
            let rate = |count: usize, unit: &str| match count {
                0 => String::new(),
                _ => format!("{:>10.1} {unit}", count as f64 / timing.seconds / 1e9),
            };
            let (bytes, arithmetic) = (rate(timing.weight_bytes, "GB/s"), rate(2 * timing.multiply_adds, "GFLOP/s"));
            let line = format!("{:<72}{:>11.1} µs{bytes:15}{arithmetic}", case.name, timing.seconds * 1e6);
            print(line.trim_end())?;
        }
        rows.push(json!({ "case": case.name, "seconds": timing.seconds, "weight_bytes": timing.weight_bytes,
 "multiply_adds": timing.multiply_adds }));
    }
    Ok(if settings.json { print(json!({ "cases": rows })) } else { Ok(()) }?)
}

pub fn disk(file: &Path, seconds: usize, settings: &Settings) -> Result<()> {
    let rate = dipper_disk::measure(file, seconds as f64)?;
    Ok(if settings.json {
        print(json!({ "bytes_per_second": rate }))
    } else {
        print(format_args!("{:.2} GB/s", rate / 1e9))
    }?)
}

pub fn cache(path: &Path, settings: &Settings) -> Result<()> {
    const MOST_BYTES: u64 = 256 << 20;
    const MOST_EXPERTS: u32 = 1 << 14;
    let unreadable = || format!("cannot read traces from {}", path.display());
    ensure!(path.metadata().with_context(unreadable)?.len() <= MOST_BYTES, "{}: the limit is 256 MiB", unreadable());
    let bytes = std::fs::read(path).with_context(unreadable)?;
    let mut traces = SafeTensors::deserialize(&bytes).with_context(unreadable)?.tensors();
    traces.sort_by(|(first, _), (second, _)| first.cmp(second));
    let mut rows = Vec::new();
    if !settings.json {
        print(format_args!("{:<24}{:>8}{:>8}{:>8}{:>9}", "hits, %", "cached", "Dipper", "LRU", "optimum"))?;
    }
    for (name, trace) in traces {
        let (&[tokens, layers @ ..=1024, chosen], Dtype::U8 | Dtype::I16 | Dtype::I32) = (trace.shape(), trace.dtype())
        else {
            bail!(
                "{}: `{name}` is not [token, layer, choice] of U8, I16 or I32, with at most 1024 layers",
                unreadable()
            );
        };
        let id = |bytes: &[u8]| bytes.iter().rev().fold(0, |id, byte| id << 8 | u32::from(*byte));
        let ids: Vec<u32> = trace.data().chunks(trace.dtype().bitsize() / 8).map(id).collect();
        let largest = ids.iter().max().filter(|id| **id < MOST_EXPERTS);
        let experts = *largest
            .with_context(|| format!("{}: `{name}` needs ids from 0 to {}", unreadable(), MOST_EXPERTS - 1))?
            as usize
            + 1;
        for percent in [2, 5, 10, 20, 33] {
            let rates = replay(&ids, [tokens, layers, chosen], experts, layers * experts * percent / 100);
            if !settings.json {
                let HitRates { policy, least_recently_used, optimum } = rates;
                print(format_args!(
                    "{name:<24}{percent:>7}%{:>8.1}{:>8.1}{:>9.1}",
                    100.0 * policy,
                    100.0 * least_recently_used,
                    100.0 * optimum
                ))?;
            }
            rows.push(json!({ "trace": name, "percent_cached": percent, "hit_rates": rates }));
        }
    }
    Ok(if settings.json { print(json!({ "replays": rows })) } else { Ok(()) }?)
}
