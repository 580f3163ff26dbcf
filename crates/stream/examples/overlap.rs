//! Measures how well the transfer of blocks hides behind their arithmetic.
//!
//! `cargo run --release -p dipper-stream --example overlap -- gpu|THREADS FOLDER [RATE]`
//!
//! It writes six blocks of MiniMax H3's size (4.6 GB) to a temporary file in FOLDER. For each route it times the
//! transfers alone, chooses the rows of a step so that the products alone take about as long, which is the hardest
//! case, and times both together. RATE, such as `1GB`, holds the drive to so many bytes a second, which steadies it.

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use dipper_checkpoint::Checkpoint;
use dipper_ops::operations::Linear;
use dipper_ops::{Arithmetic, Backend, Format, Matrix, Options, Tensor, random_values};
use dipper_stream::blocks::{BlockPlan, Needs, Ring};
use dipper_stream::plan::{Budget, GpuBudget, Home, Size};
use dipper_stream::{Held, Library, LoadOptions, Precision, Rounding, Silent, Source, StackId, StackSpec, Unit};
use serde_json::{Map, Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BLOCKS: usize = 6;
const SHAPES: [[usize; 2]; 4] = [[21_504, 5376], [5376, 7168], [28_672, 5376], [5376, 14_336]];
/// Longer steps are timed as several of at most this many rows.
const MOST_ROWS: usize = 2048;
const AMPLE: u64 = 1 << 40;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let options = Options { arithmetic: Arithmetic::Fast, ..Options::default() };
    let (mut backend, folder): (Box<dyn Backend>, _) = match &arguments[..] {
        [device, folder, ..] if device == "gpu" => {
            (Box::new(dipper_gpu::Gpu::open(options, Default::default())?), folder)
        }
        [threads, folder, ..] => (Box::new(dipper_cpu::Cpu::new(options, threads.parse()?)?), folder),
        _ => return Err("usage: overlap gpu|THREADS FOLDER [RATE]".into()),
    };
    let disk_rate = arguments.get(2).map(|rate| rate.parse().map(|Size(bytes)| bytes)).transpose()?;
    let folder = tempfile::tempdir_in(folder)?;
    write_blocks(folder.path())?;
    println!("{}", backend.device().description);
    let mut bench = Bench::new(backend.as_mut(), folder.path(), disk_rate)?;
    if !bench.backend.device().shares_host_memory {
        bench.load("all resident", BLOCKS, AMPLE)?.unload(bench.backend)?;
        bench.route("RAM", 0, AMPLE, 4)?;
        bench.route("RAM, half resident", BLOCKS / 2, AMPLE, 4)?;
    }
    // Room for the two read buffers, and for no block besides.
    bench.route("disk", 0, 2 << 30, 1)
}

fn write_blocks(folder: &Path) -> Result<()> {
    let (mut tensors, mut end) = (Map::new(), 0);
    for block in 0..BLOCKS {
        for (index, [rows, columns]) in SHAPES.into_iter().enumerate() {
            let offsets = [end, end + Format::Bf16.bytes(rows, columns)];
            let tensor = json!({ "dtype": "BF16", "shape": [rows, columns], "data_offsets": offsets });
            tensors.insert(format!("{block}.{index}.weight"), tensor);
            end = offsets[1];
        }
    }
    let mut header = Value::Object(tensors).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut file = File::create(folder.join("model.safetensors"))?;
    file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
    let matrices = SHAPES.iter().map(|[rows, columns]| Matrix::random(Format::Bf16, *rows, *columns, 1));
    let matrices = matrices.collect::<dipper_ops::Result<Vec<_>>>()?;
    (0..BLOCKS).flat_map(|_| &matrices).try_for_each(|matrix| file.write_all(matrix.codes()))?;
    Ok(file.sync_all()?)
}

struct Bench<'a> {
    backend: &'a mut dyn Backend,
    folder: &'a Path,
    disk_rate: Option<u64>,
    units: Vec<Unit>,
    stacks: Vec<StackId>,
    input: Tensor,
    output: Tensor,
}

impl<'a> Bench<'a> {
    fn new(backend: &'a mut dyn Backend, folder: &'a Path, disk_rate: Option<u64>) -> Result<Self> {
        let (mut units, mut stacks) = (vec![Unit::default(); BLOCKS], Vec::new());
        for (block, unit) in units.iter_mut().enumerate() {
            let add = |(index, [rows, columns]): (usize, [usize; 2])| {
                unit.add_stack(StackSpec::whole(format!("{block}.{index}"), rows, columns, Rounding::Any))
            };
            stacks = SHAPES.into_iter().enumerate().map(add).collect();
        }
        let (input, output) = (backend.allocate(MOST_ROWS, SHAPES[3][1])?, backend.allocate(MOST_ROWS, SHAPES[2][0])?);
        backend.write(input, &random_values(input.size(), 1.0, 2))?;
        Ok(Self { backend, folder, disk_rate, units, stacks, input, output })
    }

    fn load(&mut self, name: &str, resident: usize, host: u64) -> Result<Ring> {
        let library = Library::open(Source::Files(Box::new(Checkpoint::open(self.folder)?)), self.units.clone())?;
        let shared = self.backend.device().shares_host_memory;
        let budget = Budget {
            host,
            overhead: 0,
            gpu: Some(GpuBudget { bytes: AMPLE, overhead: 0, shared, largest_tensor: AMPLE }),
        };
        let needs = Needs { device: 0, host: 0, passes: 2 };
        let plan = BlockPlan::new(&library, Precision::Native, budget, needs, Some(resident))?;
        let on_disk = plan.homes.iter().filter(|home| **home == Home::Disk).count();
        let options = LoadOptions {
            cache_root: self.folder.into(),
            keep_cache: false,
            mirrors: Vec::new(),
            prefetch: true,
            disk_rate: self.disk_rate,
            threads: 1,
            reporter: Arc::new(Silent),
        };
        let start = Instant::now();
        let ring = Ring::load(library, plan, self.backend, &options)?;
        let (seconds, read) = (start.elapsed().as_secs_f64(), ring.traffic().bytes_read as f64 / 1e9);
        println!(
            "{name}: {resident} blocks resident, {on_disk} on disk; loaded in {seconds:.2} s, {:.2} GB/s",
            read / seconds
        );
        Ok(ring)
    }

    fn compute(&mut self, held: &Held, rows: usize) -> Result<()> {
        for rows in (0..rows).step_by(MOST_ROWS).map(|first| MOST_ROWS.min(rows - first)) {
            for weights in self.stacks.iter().map(|stack| held[*stack]) {
                let (input, output) = (self.input.view(rows, weights.columns), self.output.view(rows, weights.rows));
                self.backend.record(Linear::new(input, weights, output))?;
            }
        }
        Ok(())
    }

    /// The seconds of one block's products.
    fn compute_seconds(&mut self, ring: &mut Ring, rows: usize) -> Result<f64> {
        const REPEATS: usize = 3;
        let held = ring.enter(0, self.backend)?;
        self.compute(&held, rows)?;
        self.backend.finish()?;
        let start = Instant::now();
        (0..REPEATS).try_for_each(|_| self.compute(&held, rows))?;
        self.backend.finish()?;
        Ok(start.elapsed().as_secs_f64() / REPEATS as f64)
    }

    /// The seconds for each block over whole passes, after half a pass in which the pipeline fills.
    fn streamed_seconds(&mut self, ring: &mut Ring, rows: usize, passes: usize) -> Result<f64> {
        let (mut start, first) = (Instant::now(), 1 + BLOCKS / 2);
        for step in 1..=first + passes * BLOCKS {
            let held = ring.enter(step % BLOCKS, self.backend)?;
            if step == first {
                start = Instant::now();
            }
            if step < first + passes * BLOCKS {
                self.compute(&held, rows)?;
            }
        }
        let seconds = start.elapsed().as_secs_f64() / (passes * BLOCKS) as f64;
        self.backend.finish()?;
        Ok(seconds)
    }

    fn route(&mut self, name: &str, resident: usize, host: u64, passes: usize) -> Result<()> {
        let mut ring = self.load(name, resident, host)?;
        // Products of one row cost next to nothing, and make the device wait for each copy.
        let mut transfer = self.streamed_seconds(&mut ring, 1, passes)?;
        if ring.traffic().stalled_seconds == 0.0 {
            // A first run from RAM is slower than later ones, which would flatter the ratio.
            transfer = transfer.min(self.streamed_seconds(&mut ring, 1, passes)?);
        }
        let mut rows = 32;
        rows = ((rows as f64 * transfer / self.compute_seconds(&mut ring, rows)?) as usize).max(2);
        rows = ((rows as f64 * transfer / self.compute_seconds(&mut ring, rows)?) as usize).max(2);
        let compute = self.compute_seconds(&mut ring, rows)?;
        let (start, stalled) = (Instant::now(), ring.traffic().stalled_seconds);
        let both = self.streamed_seconds(&mut ring, rows, passes)?;
        let stalled = 100.0 * (ring.traffic().stalled_seconds - stalled) / start.elapsed().as_secs_f64();
        let [transfer, compute, both] = [transfer, compute, both].map(|seconds| 1e3 * seconds);
        let ratio = both / transfer.max(compute);
        println!(
            "  a block: transfer {transfer:.1} ms, {rows} rows {compute:.1} ms, both {both:.1} ms, ratio {ratio:.3}"
        );
        println!("  the host waited for the drive {stalled:.0}% of the time");
        Ok(ring.unload(self.backend)?)
    }
}
