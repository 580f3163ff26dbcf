//! From a job to latents, and from latents to sound and frames.

use dipper_media::{ClipWriter, Filter, Footage, Picture, Sound};
use dipper_network::Stage;
use dipper_prompt::Sights;

use crate::conditions::{augment, sample};
use crate::error::check_finite;
use crate::files::cache::Shelf;
use crate::transformer::{Denoiser, Evaluator, Modulations, Rows};
use crate::{Error, Itinerary, Job, Kind, Latents, Model, Noise, Progress, Result, Runner, Step, packing, sampler};

/// Takes a job from `progress` through its remaining steps, calling `after_step` wherever it could be taken up again.
pub fn denoise(
    (model, job, noise): (&Model, &Job, &Noise),
    mut progress: Progress,
    runner: &mut Runner,
    itinerary: &mut Itinerary,
    after_step: &mut dyn FnMut(Step) -> Result<()>,
) -> Result<Latents> {
    let (transformer, first) = (&model.transformer, progress.steps);
    if first == job.schedule.steps() {
        return Ok(progress.latents);
    }
    if !job.savings.can_pause(first) {
        return Err(Error::Request(format!("this run cannot go on after step {first}, since no evaluation follows")));
    }
    let embedding = embed_prompt(model, job, runner, itinerary)?;
    let rows = encode_conditions((model, job, noise), runner, itinerary)?;
    let text =
        runner.run(itinerary.require(Kind::Refiner), |stage| Ok(transformer.refiner.run(stage, &embedding)?))?;
    check_finite(&text, "the token refiner")?;
    let mut modulations = modulate(model, job, runner, itinerary)?;

    let mut phase = itinerary.require(Kind::Denoising);
    if job.savings.skip_blocks > 0 {
        let scored = job.scored_entries();
        let strength = |block| modulations.gate_strength(block, &scored, transformer.sizes.block.width);
        progress.skipped_blocks = job.savings.weakest_blocks(strength);
        modulations.truncate(job.schedule.distinct_entries().len());
        phase = phase.again(&model.folder, &transformer.denoiser.part, &Denoiser::units(&progress.skipped_blocks))?;
    }
    phase.weigh(Evaluator::work(transformer, job, first, &progress.skipped_blocks));
    runner.run(phase, |stage| {
        let evaluator = Evaluator::new(stage, transformer, job, &text, &progress.skipped_blocks)?;
        sampler::sample(stage, (job, &evaluator, &modulations), rows, progress, after_step)
    })
}

fn embed_prompt(model: &Model, job: &Job, runner: &mut Runner, itinerary: &mut Itinerary) -> Result<Vec<f32>> {
    let (vision, language) = (itinerary.take(Kind::VisionTower), itinerary.require(Kind::LanguageModel));
    let configs = model.folder.config("text_encoder/config.json")?.json().to_string();
    let shelf = Shelf::new(
        "prompt",
        runner,
        &language,
        vision.as_ref(),
        (&job.presentation, configs, language.plan.homes.len()),
    );
    shelf.find_or_make([job.presentation.ids.len(), model.prompt.language.width()], || {
        let look = |phase| runner.run(phase, |stage| Ok(model.prompt.vision.run(stage, &job.presentation)?));
        let sights: Sights = vision.map(look).transpose()?.unwrap_or_default();
        let embedding =
            runner.run(language, |stage| Ok(model.prompt.language.run(stage, &job.presentation, &sights)?))?;
        check_finite(&embedding, "the prompt encoder").map(|()| embedding)
    })
}

/// The conditions' video rows and audio rows.
fn encode_conditions(
    (model, job, noise): (&Model, &Job, &Noise),
    runner: &mut Runner,
    itinerary: &mut Itinerary,
) -> Result<Rows> {
    let [mut video_rows, mut audio_rows] = Rows::default();
    let encode_pictures = |stage: &mut Stage| {
        let clips = job.conditions.iter().map(|condition| &condition.frames).filter(|frames| !frames.is_empty());
        for (index, (frames, [posterior, mixed_in])) in clips.zip(&noise.conditions).enumerate() {
            let mut latent = sample(&model.video_vae, &model.video_vae.encoder.run(stage, frames)?, posterior);
            show(stage, format_args!("cond.{index}.latent"), &latent.values)?;
            augment(&mut latent, mixed_in);
            video_rows.extend(packing::video_rows(&latent, job.geometry.patch));
        }
        show(stage, format_args!("cond_rows"), &video_rows)?;
        check_finite(&video_rows, "the video encoder")
    };
    itinerary.take(Kind::VideoEncoder).map(|phase| runner.run(phase, encode_pictures)).transpose()?;
    let encode_sounds = |stage: &mut Stage| {
        for (index, sound) in job.conditions.iter().flat_map(|condition| &condition.sound).enumerate() {
            let latent = model.audio_vae.encoder.run(stage, sound)?;
            show(stage, format_args!("cond_audio.{index}.latent"), &latent.values)?;
            audio_rows.extend(packing::audio_rows(&latent));
        }
        check_finite(&audio_rows, "the audio encoder")
    };
    itinerary.take(Kind::AudioEncoder).map(|phase| runner.run(phase, encode_sounds)).transpose()?;
    Ok([video_rows, audio_rows])
}

/// Offers a result that is on the host to the watcher.
fn show(stage: &mut Stage, name: std::fmt::Arguments, values: &[f32]) -> Result<()> {
    if stage.watcher.wants(name) {
        stage.watcher.see(name.to_string(), values.len(), values.to_vec())?;
    }
    Ok(())
}

fn modulate(model: &Model, job: &Job, runner: &mut Runner, itinerary: &mut Itinerary) -> Result<Modulations> {
    let (modulator, entries) = (&model.transformer.modulator, job.entries());
    let phase = itinerary.require(Kind::Modulation);
    let key: Vec<_> = entries.iter().map(|entry| (entry.timestep.to_bits(), entry.tag as u8)).collect();
    let values =
        Shelf::new("adaln", runner, &phase, None, key).find_or_make(modulator.result_shape(&entries), || {
            let values = runner.run(phase, |stage| Ok(modulator.run(stage, &entries)?))?;
            if let Some(index) = values.iter().position(|value| !value.is_finite()) {
                let sizes = model.transformer.sizes;
                let block = index / sizes.block.width % sizes.modulation_vectors() / 6;
                let place = if block < sizes.blocks { format!("block {block}") } else { "the output layer".into() };
                return Err(Error::NotFinite(format!("the AdaLN projection of {place}, before step 1")));
            }
            Ok(values)
        })?;
    Ok(Modulations { entries, values })
}

/// Takes a clip as it is decoded.
pub trait Destination {
    /// Takes the whole sound, before the first frame.
    fn start(&mut self, sound: Sound) -> Result<()>;

    /// Takes the next frame.
    fn push(&mut self, frame: Picture) -> Result<()>;
}

impl Destination for ClipWriter {
    fn start(&mut self, sound: Sound) -> Result<()> {
        Ok(ClipWriter::start(self, &sound)?)
    }

    fn push(&mut self, frame: Picture) -> Result<()> {
        Ok(ClipWriter::push(self, &frame)?)
    }
}

impl Destination for Footage {
    fn start(&mut self, sound: Sound) -> Result<()> {
        self.sound = Some(sound);
        Ok(())
    }

    fn push(&mut self, frame: Picture) -> Result<()> {
        self.frames.push(frame);
        Ok(())
    }
}

/// Decodes the sound, and then the frames chunk by chunk. Those that were rendered small are enlarged to `size`.
pub fn decode(
    model: &Model,
    latents: &Latents,
    size: [usize; 2],
    runner: &mut Runner,
    itinerary: &mut Itinerary,
    destination: &mut dyn Destination,
) -> Result<()> {
    let sound = runner.run(itinerary.require(Kind::AudioDecoder), |stage| {
        Ok(model.audio_vae.decoder.run(stage, &latents.audio)?)
    })?;
    sound.channels.iter().try_for_each(|channel| check_finite(channel, "the audio decoder"))?;
    destination.start(sound)?;
    runner.run(itinerary.require(Kind::VideoDecoder), |stage| {
        model.video_vae.decoder.run(stage, &latents.video, |frame| {
            let is_small = [frame.width, frame.height] != size;
            destination.push(if is_small { frame.resize(size[0], size[1], Filter::Lanczos) } else { frame })
        })
    })
}
