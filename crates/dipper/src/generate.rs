//! Turns a prompt into tokens, and goes on with the CPU if a GPU fails on the way.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::Result;
use dipper_text::{Input, Logits, Sequence};
use dipper_tokens::Sampler;

use crate::engine::Engine;
use crate::profile::Phase;

/// How often the use of experts is stored during a long answer, which is often ended with Ctrl-C.
const BETWEEN_SAVES: Duration = Duration::from_secs(30);

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The model chose an end token, or wrote a stop string.
    Stop,
    /// It reached `--max-tokens`.
    Length,
    /// It filled the context.
    Context,
}

/// What to generate.
pub struct Job<'a> {
    pub prompt: &'a [u32],
    pub most_tokens: usize,
    pub end_ids: &'a [u32],
    pub sampler: Sampler,
}

/// Who hears of an answer as it grows.
pub trait Listener {
    /// Whether it wants [`prompt_logits`](Self::prompt_logits).
    fn wants_prompt_logits(&self) -> bool;

    /// The logits of a position of the prompt. After a recovery the positions start again.
    fn prompt_logits(&mut self, position: usize, logits: &[f32]);

    /// The next token, unless it is an end token.
    fn token(&mut self, id: u32) -> Result<ControlFlow<()>>;
}

/// A finished answer.
pub struct Answer {
    /// Its tokens, with the end token if one came.
    pub ids: Vec<u32>,
    pub ending: Ending,
    pub first_token: Instant,
    pub prefill: Phase,
    pub decode: Phase,
}

pub fn generate(engine: &mut Engine, mut job: Job, listener: &mut dyn Listener) -> Result<Answer> {
    let mut ids = job.prompt.to_vec();
    let mut sequence = None;
    let mut meter = Phase::start(engine.model());
    let mut next = next_token(engine, &mut sequence, &ids, &mut job, listener)?;
    let first_token = Instant::now();
    let prefill = meter.finish(engine.model(), ids.len());

    let (mut steps, mut saved) = (0, first_token);
    let ending = loop {
        if job.most_tokens == 0 {
            break Ending::Length;
        }
        ids.push(next);
        if job.end_ids.contains(&next) || listener.token(next)?.is_break() {
            break Ending::Stop;
        } else if ids.len() - job.prompt.len() == job.most_tokens {
            break Ending::Length;
        } else if ids.len() > engine.model().residence().plan().context {
            break Ending::Context;
        }
        next = next_token(engine, &mut sequence, &ids, &mut job, listener)?;
        steps += 1;
        if saved.elapsed() > BETWEEN_SAVES {
            engine.save_usage();
            saved = Instant::now();
        }
    };
    let decode = meter.finish(engine.model(), steps);
    engine.save_usage();
    Ok(Answer { ids: ids.split_off(job.prompt.len()), ending, first_token, prefill, decode })
}

/// Chooses the token after `ids`. `sequence` has seen all but the last of them, or does not exist yet.
fn next_token(
    engine: &mut Engine,
    sequence: &mut Option<Sequence>,
    ids: &[u32],
    job: &mut Job,
    listener: &mut dyn Listener,
) -> Result<u32> {
    loop {
        let model = engine.model();
        let has_gpu = model.devices().gpu.is_some();
        let logits = match sequence {
            Some(sequence) => model.decode(&mut [Input { sequence, ids: &ids[ids.len() - 1..] }]),
            None => model.open().and_then(|opened| {
                let is_wanted = listener.wants_prompt_logits() && ids.len() == job.prompt.len();
                let mut positions = 0..;
                let mut each = |logits: &[f32]| listener.prompt_logits(positions.next().unwrap_or_default(), logits);
                model.prefill(
                    sequence.insert(opened),
                    ids,
                    if is_wanted { Logits::Each(&mut each) } else { Logits::Last },
                    None,
                )
            }),
        };
        let error = match logits.map(|logits| job.sampler.sample(logits)) {
            Ok(Err(error)) if has_gpu => dipper_ops::Error::Failed(error.to_string()).into(),
            Ok(token) => return Ok(token?),
            Err(error) => error,
        };
        engine.recover(error.into(), ids.len())?;
        *sequence = None;
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use dipper_cpu::Cpu;
    use dipper_ops::{Backend, Counters, Device, DeviceKind, Error, Matrix, Operation, Result, Tensor, Weights};
    use dipper_tokens::Sampling;

    use super::*;
    use crate::engine::{Subject, Workload};
    use crate::settings::{DeviceChoice, PrecisionChoice, Settings};

    /// A stand-in for a GPU that is lost after some calls.
    struct Failing {
        inner: Cpu,
        device: Device,
        calls_left: usize,
        /// Whether it gives wrong results for a while before it says that it is lost.
        is_silent: bool,
    }

    const LOST_SILENTLY: usize = 500;

    impl Failing {
        fn spend(&mut self) -> Result<&mut Cpu> {
            self.calls_left = self.calls_left.checked_sub(1).ok_or(Error::Failed("injected fault".into()))?;
            Ok(&mut self.inner)
        }
    }

    impl Backend for Failing {
        fn device(&self) -> &Device {
            &self.device
        }
        fn allocate(&mut self, rows: usize, width: usize) -> Result<Tensor> {
            self.spend()?.allocate(rows, width)
        }
        fn free(&mut self, tensor: Tensor) {
            self.inner.free(tensor);
        }
        fn load(&mut self, matrices: &[Matrix]) -> Result<Weights> {
            self.spend()?.load(matrices)
        }
        fn replace(&mut self, weights: Weights, matrices: &[Matrix]) -> Result<()> {
            self.spend()?.replace(weights, matrices)
        }
        fn unload(&mut self, weights: Weights) {
            self.inner.unload(weights);
        }
        fn write_words(&mut self, tensor: Tensor, words: &[u32]) -> Result<()> {
            self.spend()?.write_words(tensor, words)
        }
        fn run(&mut self, operation: &Operation) -> Result<()> {
            self.spend()?.run(operation)
        }
        fn read_words(&mut self, tensor: Tensor, words: &mut [u32]) -> Result<()> {
            self.spend()?.read_words(tensor, words)?;
            if self.calls_left < LOST_SILENTLY && self.is_silent {
                words.fill(f32::NAN.to_bits());
            }
            Ok(())
        }
        fn counters(&mut self) -> &mut Counters {
            self.inner.counters()
        }
    }

    impl Listener for Vec<u32> {
        fn wants_prompt_logits(&self) -> bool {
            false
        }
        fn prompt_logits(&mut self, _: usize, _: &[f32]) {}
        fn token(&mut self, id: u32) -> anyhow::Result<ControlFlow<()>> {
            self.push(id);
            Ok(ControlFlow::Continue(()))
        }
    }

    /// The tokens that a listener heard, and the device that the answer ended on.
    fn answer(device: DeviceChoice, calls_left: usize) -> anyhow::Result<(Vec<u32>, &'static str)> {
        let settings = Settings {
            device,
            precision: PrecisionChoice::Exact,
            threads: Some(1),
            no_cache: true,
            ..Settings::default()
        };
        let subject =
            Subject::locate(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/text/k3").to_str().unwrap())?;
        let inner = Cpu::new(settings.backend_options(), 1)?;
        let gpu = Failing {
            device: Device { kind: DeviceKind::Vulkan, ..inner.device().clone() },
            inner,
            calls_left,
            is_silent: calls_left == 1500,
        };
        let mut engine = Engine::load_beside(
            Some(Box::new(gpu)),
            &settings,
            &subject,
            Workload::fixed(64, 3, &subject.architecture)?,
        )?;
        let sampler = Sampler::new(Sampling { seed: 7, frequency_penalty: 0.5, ..Sampling::default() }, &[])?;
        let mut heard = Vec::new();
        generate(&mut engine, Job { prompt: &[5, 6, 7], most_tokens: 20, end_ids: &[], sampler }, &mut heard)?;
        Ok((heard, engine.device_name()))
    }

    #[test]
    fn a_gpu_that_fails_while_loading_reading_or_answering_is_replaced_by_the_cpu() {
        let (expected, device) = answer(DeviceChoice::Auto, usize::MAX).unwrap();
        assert_eq!((expected.len(), device), (20, "vulkan"));
        for calls in [0, 50, 200, 250, 300, 1000, 1500, 2000] {
            assert_eq!(answer(DeviceChoice::Auto, calls).unwrap(), (expected.clone(), "cpu"), "after {calls} calls");
        }
    }

    #[test]
    fn a_named_gpu_is_never_replaced() {
        for calls in [0, 1000] {
            assert!(answer(DeviceChoice::Vulkan, calls).unwrap_err().to_string().contains("injected fault"));
        }
    }
}
