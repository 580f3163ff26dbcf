//! From a job to latents, and from latents to sound and frames.

use dipper_media::{ClipWriter, Footage, Picture, Sound};
use dipper_network::Stage;
use dipper_prompt::Sights;

use crate::conditions::{augment, sample};
use crate::error::check_finite;
use crate::files::cache::Shelf;
use crate::schedule::Class;
use crate::transformer::{Modulations, Rows};
use crate::{Error, Itinerary, Job, Kind, Latents, Model, Noise, Result, Runner, packing};

/// A run between two steps.
#[derive(Clone, Debug)]
pub struct Progress {
    /// The steps that are done.
    pub steps: usize,
    /// The latents after them.
    pub latents: Latents,
}

/// What a step has just made.
pub struct Step<'a> {
    /// Where the run stands.
    pub progress: &'a Progress,
    job: &'a Job,
    /// The velocity of the clip's video rows.
    velocity: &'a [f32],
}

impl Step<'_> {
    /// The pictures' latent as it would end if the velocity held.
    pub fn estimate(&self) -> dipper_vae::VideoLatent {
        let (video, remaining) = (&self.progress.latents.video, self.job.schedule.video[self.progress.steps]);
        let mut estimate = packing::video_latent(self.velocity, video.shape, self.job.geometry.patch);
        estimate.values.iter_mut().zip(&video.values).for_each(|(value, now)| *value = now + remaining * *value);
        estimate
    }
}

/// Takes a job from `progress` through its remaining steps, calling `after_step` after each.
pub fn denoise(
    (model, job, noise): (&Model, &Job, &Noise),
    mut progress: Progress,
    runner: &mut Runner,
    itinerary: &mut Itinerary,
    after_step: &mut dyn FnMut(Step) -> Result<()>,
) -> Result<Latents> {
    let (schedule, patch, transformer) = (&job.schedule, job.geometry.patch, &model.transformer);
    if progress.steps == schedule.steps() {
        return Ok(progress.latents);
    }
    let embedding = embed_prompt(model, job, runner, itinerary)?;
    let mut rows = encode_conditions((model, job, noise), runner, itinerary)?;
    let text =
        runner.run(itinerary.require(Kind::Refiner), |stage| Ok(transformer.refiner.run(stage, &embedding)?))?;
    check_finite(&text, "the token refiner")?;
    let modulations = modulate(model, job, runner, itinerary)?;

    // The clip's rows follow those of the conditions, which no step changes.
    let starts = rows.each_ref().map(Vec::len);
    rows[0].extend(packing::video_rows(&progress.latents.video, patch));
    rows[1].extend(packing::audio_rows(&progress.latents.audio));
    runner.run(itinerary.require(Kind::Denoising), |stage| {
        let (denoiser, width) = (&transformer.denoiser, transformer.sizes.block.width);
        let workspace = denoiser.prepare(stage, &job.packing, Class::COUNT, &text)?;
        for step in progress.steps..schedule.steps() {
            let table = modulations.table(&schedule.entries(step), width);
            let velocities = denoiser.run(stage, &workspace, &rows, &table)?;
            let name = format!("step {} of {}", step + 1, schedule.steps());
            if velocities.iter().any(|velocity| check_finite(velocity, "").is_err()) {
                return Err(Error::NotFinite(format!(
                    "{} in {name}",
                    denoiser.find_fault(stage, &workspace, &rows, &table)?
                )));
            }
            for (stream, levels) in [&schedule.video, &schedule.audio].into_iter().enumerate() {
                let (clip, stride) = (&mut rows[stream][starts[stream]..], levels[step] - levels[step + 1]);
                clip.iter_mut()
                    .zip(&velocities[stream][starts[stream]..])
                    .for_each(|(value, velocity)| *value += stride * velocity);
                check_finite(clip, format_args!("the update after the last block in {name}"))?;
            }
            let video = packing::video_latent(&rows[0][starts[0]..], job.video_shape(), patch);
            let audio = packing::audio_latent(&rows[1][starts[1]..], job.audio_shape());
            progress = Progress { steps: step + 1, latents: Latents { video, audio } };
            after_step(Step { progress: &progress, job, velocity: &velocities[0][starts[0]..] })?;
        }
        Ok(progress.latents)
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
    let (modulator, entries) = (&model.transformer.modulator, job.schedule.distinct_entries());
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

/// Decodes the sound, and then the frames chunk by chunk.
pub fn decode(
    model: &Model,
    latents: &Latents,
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
        model.video_vae.decoder.run(stage, &latents.video, |frame| destination.push(frame))
    })
}
