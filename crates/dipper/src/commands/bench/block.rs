//! `dipper bench block` and `dipper bench streaming`: H3's transformer blocks at the released width.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use dipper_network::{Stage, Watcher};
use dipper_ops::{Backend, random_values};
use dipper_stream::Library;
use dipper_stream::blocks::BlockPlan;
use dipper_stream::plan::{Budget, Size};
use dipper_video::files::released;
use dipper_video::packing::{Packing, Source};
use dipper_video::schedule::Class;
use dipper_video::transformer::{Rows, Workspace};
use dipper_video::{Model, Task};
use serde_json::{Value, json};

use super::comparison::{Spread, alternate, run_peer};
use super::random_files;
use crate::console::{note, print};
use crate::engine::load_options;
use crate::hardware::{self, Budgets};
use crate::settings::{CudaForms, Settings, count_up_to};
use crate::video::{Studio, precision};

/// From one row of each kind to four times the longest clip at the usual size.
pub const ROWS: RangeInclusive<u64> = 3..=1 << 19;

#[derive(Args, Debug)]
#[command(after_help = "Example:\n  dipper bench block --rows 1920 --against \"python tools/peers/h3_block.py 1920\"")]
pub struct BlockArguments {
    /// The length of the sequence
    #[arg(long, value_name = "N", default_value_t = 1920, value_parser = RangedU64ValueParser::<usize>::new().range(ROWS))]
    rows: usize,
    /// Timed turns of each contender
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count_up_to(1000))]
    repeats: usize,
    /// Alternate with this command, whose last line is JSON with block_ms.median
    #[arg(long, value_name = "COMMAND")]
    against: Option<String>,
    /// Alternate with the same GPU's portable kernels, which use no cooperative matrices
    #[arg(long, conflicts_with = "against")]
    against_portable: bool,
    #[command(flatten)]
    pub forms: CudaForms,
}

#[derive(Args, Debug)]
#[command(after_help = "--memory decides whether a GPU's blocks come from RAM or from the folder.\n\n\
Example:\n  dipper bench streaming --layers 6 --weights h3-slice --rows 1920")]
pub struct StreamingArguments {
    /// The length of the sequence
    #[arg(long, value_name = "N", default_value_t = 1920, value_parser = RangedU64ValueParser::<usize>::new().range(ROWS))]
    rows: usize,
    /// The blocks of a step
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count_up_to(50))]
    layers: usize,
    /// Timed steps of each kind
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count_up_to(1000))]
    repeats: usize,
    /// Write the weights to this folder, once, and read them from there [default: make them in memory]
    #[arg(long, value_name = "DIR")]
    weights: Option<PathBuf>,
}

pub struct Unwatched;

impl Watcher for Unwatched {}

/// A sequence of one audio row, one text row, and video rows.
pub fn packing(rows: usize) -> Packing {
    let mut packing = Packing::default();
    for row in 0..rows {
        let (source, class) = [(Source::Audio, Class::Audio), (Source::Text, Class::Text)]
            .get(row)
            .copied()
            .unwrap_or((Source::Video, Class::Video));
        packing.push(source, class as u32, [row / 256, row / 16 % 16, row % 16].map(|coordinate| coordinate as f64));
    }
    packing
}

/// The denoiser, loaded and with random inputs.
pub struct Bench<'a> {
    model: &'a Model,
    stage: Stage<'a>,
    /// One for each sequence.
    inputs: Vec<(Workspace<'a>, Rows)>,
    /// AdaLN's `[vectors, entries, width]`.
    pub table: Vec<f32>,
    plan: BlockPlan,
}

impl<'a> Bench<'a> {
    /// Loads it for these sequences, the longest first, and takes one step to warm up.
    fn new(
        model: &'a Model,
        packings: &'a [Packing],
        backend: &'a mut dyn Backend,
        settings: &Settings,
        budget: Budget,
    ) -> Result<Self> {
        let origin = (model, model.folder.library(&model.transformer.denoiser.part)?);
        let mut bench = Self::load(origin, packings, backend, settings, budget, Box::leak(Box::new(Unwatched)))?;
        bench.step(0).map(|_| bench)
    }

    /// Loads it from a library of its units.
    pub fn load(
        (model, library): (&'a Model, Library),
        packings: &'a [Packing],
        backend: &'a mut dyn Backend,
        settings: &Settings,
        budget: Budget,
        watcher: &'a mut dyn Watcher,
    ) -> Result<Self> {
        let (denoiser, sizes) = (&model.transformer.denoiser, model.transformer.sizes);
        let needs = denoiser.needs(&packings[0], Class::COUNT, 100);
        let plan =
            BlockPlan::new(&library, precision(settings, backend.device())?, budget, needs, settings.gpu_layers)?;
        let mut stage = Stage::open(library, plan.clone(), backend, &load_options(settings), watcher)?;
        let mut inputs = Vec::new();
        for packing in packings {
            let random = |source, width| random_values(packing.count(source) * width, 1.7, source as u64);
            let workspace =
                denoiser.prepare(&mut stage, packing, Class::COUNT, &random(Source::Text, sizes.block.width))?;
            inputs.push((
                workspace,
                [random(Source::Video, sizes.patch_width()), random(Source::Audio, sizes.audio_channels)],
            ));
        }
        let table = random_values(sizes.modulation_vectors() * Class::COUNT * sizes.block.width, 0.2, 0);
        Ok(Self { model, stage, inputs, table, plan })
    }

    /// The most bytes of weights and buffers that the device has held.
    pub fn peak_bytes(&mut self) -> u64 {
        self.stage.backend.counters().peak_bytes_held
    }

    /// The seconds of a whole step of one of the sequences.
    pub fn step(&mut self, sequence: usize) -> Result<f64> {
        let (started, (workspace, rows)) = (Instant::now(), &self.inputs[sequence]);
        self.model.transformer.denoiser.run(&mut self.stage, workspace, rows, &self.table)?;
        Ok(started.elapsed().as_secs_f64())
    }

    /// The milliseconds of the first block: the mean of as many runs as take about a quarter of a second.
    pub fn block(&mut self) -> Result<f64> {
        const LONG_ENOUGH: f64 = 0.25;
        let mut time = |runs: usize| -> Result<f64> {
            let started = Instant::now();
            (0..runs)
                .try_for_each(|_| self.model.transformer.denoiser.run_block(&mut self.stage, &self.inputs[0].0, 0))?;
            self.stage.backend.finish()?;
            Ok(started.elapsed().as_secs_f64() / runs as f64)
        };
        let once = time(1)?;
        if once >= LONG_ENOUGH {
            return Ok(1e3 * once);
        }
        // A GPU that was idle during the other's turn takes as long again to raise its clock.
        let runs = (LONG_ENOUGH / once).min(200.0) as usize;
        time(runs).and_then(|_| time(runs)).map(|seconds| 1e3 * seconds)
    }
}

pub fn block(arguments: &BlockArguments, settings: &Settings) -> Result<()> {
    let (mut model, packing, mut studio) =
        (released::model(Task::Text, Some(1))?, [packing(arguments.rows)], Studio::open(settings)?);
    crate::video::tune(&mut model, settings);
    let portable = || hardware::open_portable_gpu(settings, studio.backend().device().kind);
    let mut portable = arguments.against_portable.then(portable).transpose()?;
    let (budget, precision, device) =
        (studio.budget(), studio.precision, studio.backend().device().description.clone());
    note(format_args!("one H3 block on {} rows, {}, on {device}", arguments.rows, studio.describe_precision()));
    let mut ours = Bench::new(&model, &packing, studio.backend(), settings, budget)?;
    let mut plain = portable.as_mut().map(|gpu| Bench::new(&model, &packing, gpu, settings, budget)).transpose()?;
    ours.stage.backend.counters().take();

    let started = Instant::now();
    let mut other = || match (&mut plain, &arguments.against) {
        (Some(plain), _) => plain.block().map(Some),
        (_, Some(command)) => {
            let milliseconds = run_peer::<Value>(command, "block_ms.median")?["block_ms"]["median"].as_f64();
            milliseconds.with_context(|| format!("`{command}` printed no block_ms.median")).map(Some)
        }
        _ => Ok(None),
    };
    let times = alternate(arguments.repeats, [&mut || ours.block().map(Some), &mut other])?;
    let [own, other] = times.map(|times| times.into_iter().collect::<Option<Vec<_>>>().map(Spread::new));
    let teraflops = |spread: Spread| 2e-9 * model.transformer.denoiser.work(&packing[0]) as f64 / spread.median;
    if settings.json {
        let describe = |spread: Spread| json!({ "milliseconds": spread, "teraflops": teraflops(spread) });
        return Ok(print(
            json!({ "rows": arguments.rows, "device": device, "precision": precision, "dipper": own.map(describe), "other": other.map(describe) }),
        )?);
    }
    for (name, spread) in [("dipper", own), (if arguments.against_portable { "portable" } else { "peer" }, other)] {
        let Some(spread @ Spread { median, lowest, highest }) = spread else { continue };
        print(format_args!("{name:<9}{median:.3} ms ({lowest:.3} to {highest:.3}), {:.3} TFLOP/s", teraflops(spread)))?;
    }
    if let Some((own, other)) = own.zip(other) {
        print(format_args!("Dipper is {:.2} times as fast", other.median / own.median))?;
    }
    if settings.profile {
        let (counters, seconds) = (ours.stage.backend.counters().take(), started.elapsed().as_secs_f64());
        print(std::fmt::from_fn(|out| crate::profile::write_operations(out, "device", &counters, seconds)))?;
    }
    Ok(())
}

/// Times a step with its blocks resident, one on so few rows that only their transfer counts, and one with both.
pub fn streaming(arguments: &StreamingArguments, settings: &Settings) -> Result<()> {
    let (mut model, mut studio) = (released::model(Task::Text, Some(arguments.layers))?, Studio::open(settings)?);
    crate::video::tune(&mut model, settings);
    if let Some(folder) = &arguments.weights {
        let parts = [model.transformer.denoiser.part.clone()];
        random_files::attach(&mut model, &parts, folder)?;
    }
    let ample = Settings { memory: None, gpu_memory: None, gpu_layers: None, ..settings.clone() };
    let streamed = Settings { gpu_layers: settings.gpu_layers.or(Some(0)), ..settings.clone() };
    let packings = [packing(arguments.rows), packing(*ROWS.start() as usize)];
    let budget = Budgets::of(&ample, &studio.devices).actual;
    let mut resident = Bench::new(&model, &packings[..1], studio.backend(), &ample, budget)?;
    let fits = resident.plan.disk_bytes + resident.plan.link_bytes == 0;
    anyhow::ensure!(fits, "{} blocks do not fit on the device; lower --layers", arguments.layers);
    let compute = Spread::new((0..arguments.repeats).map(|_| resident.step(0)).collect::<Result<_>>()?);
    drop(resident);

    // A drive's rate drifts, so the other two alternate. Each turn's first step gains by the one before, and is not counted.
    let budget = Budgets::of(&streamed, &studio.devices).actual;
    let bench = RefCell::new(Bench::new(&model, &packings, studio.backend(), &streamed, budget)?);
    let turn = |sequence| {
        let mut bench = bench.borrow_mut();
        bench.step(sequence).and_then(|_| bench.step(sequence))
    };
    let [both, transfer] = alternate(arguments.repeats, [&mut || turn(0), &mut || turn(1)])?.map(Spread::new);
    let plan = bench.into_inner().plan;
    let ratio = both.median / compute.median.max(transfer.median);
    if settings.json {
        return Ok(print(
            json!({ "compute_seconds": compute, "transfer_seconds": transfer, "streamed_seconds": both, "ratio": ratio, "plan": plan }),
        )?);
    }
    print(format_args!(
        "a step reads {} from disk and sends {} to the GPU",
        Size(plan.disk_bytes),
        Size(plan.link_bytes)
    ))?;
    for (name, Spread { median, lowest, highest }) in [("compute", compute), ("transfer", transfer), ("streamed", both)]
    {
        print(format_args!("{name:<9}{median:.3} s ({lowest:.3} to {highest:.3})"))?;
    }
    Ok(print(format_args!("a streamed step takes {ratio:.2} times the larger of the two"))?)
}
