//! Times prefill and decode on random token ids.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use dipper_stream::plan::Footprint;
use dipper_text::families::released::{self, Slice};
use dipper_text::{Input, Logits, Model};
use serde_json::json;

use super::comparison::{self, Speed, Spread};
use crate::console::print;
use crate::engine::{Engine, Subject, Workload};
use crate::hardware;
use crate::profile::{Peaks, Phase};
use crate::settings::{DEFAULT_MODEL, MOST_TOKENS, Settings, count_up_to};

#[derive(Args, Debug)]
#[command(
    after_help = "Examples:\n  dipper bench model kimi-k3 --layers 4 --experts 64 --precision int8 --prompt-tokens 64\n  \
dipper bench model --precision int8 --against \"dipper bench model --precision int8 --plain gated_linear --json\""
)]
pub struct Arguments {
    /// kimi-k3 or granite for that shape with random weights in memory; otherwise a folder or a name on Hugging Face
    #[arg(default_value = DEFAULT_MODEL)]
    model: String,
    /// With random weights: only the first layers
    #[arg(long, value_name = "N", value_parser = count_up_to(1024))]
    layers: Option<usize>,
    /// With random weights: the experts in each layer
    #[arg(long, value_name = "N", value_parser = count_up_to(16_384))]
    experts: Option<usize>,
    /// With random weights: the number of token ids
    #[arg(long, value_name = "N", value_parser = count_up_to(MOST_TOKENS))]
    vocabulary: Option<usize>,
    /// With random weights: let all layers draw their experts from one pool, so that any number of layers fit
    #[arg(long, value_name = "PLACE", ignore_case = true)]
    pool: Option<PoolPlace>,
    /// The length of the prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count_up_to(MOST_TOKENS))]
    prompt_tokens: usize,
    /// The single-token steps, from an empty context
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count_up_to(MOST_TOKENS))]
    decode_tokens: usize,
    /// The runs after the warm-up
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count_up_to(1000))]
    repeats: usize,
    /// Alternate with this command, whose last line is JSON with prefill_tokens_per_second and decode_tokens_per_second
    #[arg(long, value_name = "COMMAND")]
    against: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum PoolPlace {
    /// On the device, which shows the kernels' ceiling: no real machine holds K3's experts there
    Device,
}

pub fn run(arguments: &Arguments, settings: &Settings) -> Result<()> {
    let subject = subject(arguments)?;
    let Arguments { prompt_tokens, decode_tokens, repeats, .. } = *arguments;
    let workload = Workload::fixed(prompt_tokens.max(decode_tokens), prompt_tokens, &subject.architecture)?;
    let mut engine = Engine::load(settings, &subject, workload)?;

    let mut random = fastrand::Rng::with_seed(1);
    let mut latest = time(engine.model(), &mut random, prompt_tokens.min(128), decode_tokens.min(8))?;
    let mut ours = || {
        latest = time(engine.model(), &mut random, prompt_tokens, decode_tokens)?;
        let [prefill, decode] = latest.each_ref().map(Phase::tokens_per_second);
        Ok(Speed { prefill_tokens_per_second: prefill, decode_tokens_per_second: decode })
    };
    let (ours, peer) = match &arguments.against {
        Some(command) => {
            let [ours, peer] = comparison::alternate(
                repeats,
                [&mut ours, &mut || {
                    comparison::run_peer(command, "prefill_tokens_per_second and decode_tokens_per_second")
                }],
            )?;
            (ours, Some(Spread::of(&peer)))
        }
        None => ((0..repeats).map(|_| ours()).collect::<Result<_>>()?, None),
    };

    let ([prefill, decode], peaks) = (Spread::of(&ours), Peaks::of(engine.model()));
    let precision = engine.model().residence().plan().precision;
    let footprint = Footprint::new(&subject.library()?, precision, subject.architecture.activations(), false)?;
    let token_bytes: u64 = (0..subject.architecture.units.len()).flat_map(|unit| footprint.token_bytes(unit)).sum();
    // Last, since its buffer would count towards the peak.
    let device = engine.device_name();
    let kind = hardware::gpu_kind(engine.model().devices()).unwrap_or(dipper_ops::DeviceKind::Cpu);
    drop(engine);
    let memory_rate = hardware::memory_rate(settings, kind)?;
    let share = token_bytes as f64 * decode.median / memory_rate;
    if settings.json {
        return Ok(print(json!({
            "device": device, "precision": precision, "random_weights": subject.folder.is_none(),
            "prefill_tokens_per_second": prefill.median, "decode_tokens_per_second": decode.median, "runs": ours,
            "against": peer.map(|[prefill, decode]| json!({ "prefill": prefill, "decode": decode })),
            "weight_bytes_per_token": token_bytes, "memory_bytes_per_second": memory_rate, "share_of_memory_rate": share,
            "profile": { "prefill": latest[0], "decode": latest[1], "peak": peaks },
        }))?);
    }
    if arguments.pool == Some(PoolPlace::Device) {
        print("the kernels' ceiling: all layers draw their experts from one pool on the device")?;
    }
    print(format_args!(
        "prefill of {prompt_tokens}: {prefill}; first token after {:.3} s",
        prompt_tokens as f64 / prefill.median
    ))?;
    print(format_args!("decode of {decode_tokens}: {decode}"))?;
    print(format_args!(
        "  {:.3} GB of weights a token: {:.0}% of the memory's {:.1} GB/s",
        token_bytes as f64 / 1e9,
        100.0 * share,
        memory_rate / 1e9
    ))?;
    for ((name, ours), peer) in [("prefill", prefill), ("decode", decode)].into_iter().zip(peer.into_iter().flatten()) {
        print(format_args!("the other's {name}: {peer}; this one is {:.2} times as fast", ours.median / peer.median))?;
    }
    if settings.profile {
        print(format_args!("last prefill: {}\nlast decode: {}", latest[0], latest[1]))?;
    }
    Ok(print(format_args!("peak: {peaks}"))?)
}

fn subject(arguments: &Arguments) -> Result<Subject> {
    let Arguments { ref model, layers, experts, vocabulary, .. } = *arguments;
    let is_short_name = !model.contains('/') && !Path::new(model).exists();
    match released::config(model, Slice { layers, experts, vocabulary }).filter(|_| is_short_name) {
        Some(config) => Ok(Subject { is_pooled: arguments.pool.is_some(), ..Subject::random(&config?)? }),
        None => {
            ensure!(
                layers.or(experts).or(vocabulary).is_none() && arguments.pool.is_none(),
                "--layers, --experts, --vocabulary and --pool need random weights: name kimi-k3 or granite"
            );
            Subject::locate(model)
        }
    }
}

/// One prompt, and then some steps from an empty context. Every run has new ids, so that no cache learns them.
fn time(
    model: &mut Model,
    random: &mut fastrand::Rng,
    prompt_tokens: usize,
    decode_tokens: usize,
) -> Result<[Phase; 2]> {
    let vocabulary = model.architecture().vocabulary as u32;
    let ids: Vec<u32> = (0..prompt_tokens + decode_tokens).map(|_| random.u32(..vocabulary)).collect();
    let (prompt, steps) = ids.split_at(prompt_tokens);
    let mut sequence = model.open()?;
    let mut meter = Phase::start(model);
    let is_finite = model.prefill(&mut sequence, prompt, Logits::Last, None)?.iter().all(|logit| logit.is_finite());
    let prefill = meter.finish(model, prompt_tokens);
    ensure!(is_finite, "the logits are not numbers, so the times would mean nothing; run `dipper verify`");

    model.reset(&mut sequence)?;
    let mut meter = Phase::start(model);
    for id in steps.chunks(1) {
        model.decode(&mut [Input { sequence: &mut sequence, ids: id }])?;
    }
    let decode = meter.finish(model, decode_tokens);
    model.close(sequence);
    Ok([prefill, decode])
}
