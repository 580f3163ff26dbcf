//! `dipper video`: makes a clip with sound.

mod arguments;
mod files;
mod outputs;
mod references;
pub(super) mod signal;

use std::path::Path;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use dipper_media::Picture;
use dipper_network::Folder;
use dipper_prompt::Tokenizer;
use dipper_video::files::folders::{self, Extent};
use dipper_video::files::resume::SavePoint;
use dipper_video::files::tensors::Notes;
use dipper_video::geometry::{FRAME_RATE, Geometry, LONGEST_EDGE};
use dipper_video::{Job, Latents, Model, Noise, Progress, Request, Runner, Step, Task};
use serde_json::{Value, json};

pub use arguments::Arguments;
pub(super) use files::{FileFlags, introduce};
pub(super) use outputs::Outputs;
pub use signal::INTERRUPTED;
use signal::{abruptly, stop_on_signal};

use crate::console::{note, print};
use crate::settings::Settings;
use crate::video::profile::Profile;
use crate::video::{Studio, check_precision};

pub fn run(arguments: &Arguments, settings: &Settings) -> Result<()> {
    check_precision(settings)?;
    arguments.check_paths()?;
    match &arguments.from_latents {
        Some(path) => decode_alone(path, arguments, settings),
        None => generate(arguments, settings),
    }
}

fn generate(arguments: &Arguments, settings: &Settings) -> Result<()> {
    // Inputs and outputs are checked before any weight is downloaded, and memory before any is read.
    let (mut model, job, prompt) = read_job(arguments)?;
    crate::video::tune(&mut model, settings);
    let noise = match &arguments.noise {
        Some(path) => Noise::read(path, &job)?,
        None => Noise::draw(&job, arguments.seed),
    };
    let mut studio = Studio::open(settings)?;
    introduce(&model, job.task)?.into_iter().for_each(|format| studio.prefer(format));
    let mut description = describe(arguments, &job, &mut studio);
    arguments.files.describe(&mut description);
    let notes = Notes::from([("prompt".into(), prompt), ("settings".into(), description.to_string())]);
    let stop = stop_on_signal()?;
    let mut writer = arguments.outputs.open(job.size, &notes)?;

    model.folder = fetch(arguments, &model, job.task, Extent::Everything, &stop)?;
    let save_point = SavePoint::new(&arguments.outputs.anchor(), (&model, &job, &noise))?;
    let saved = find_saved(&save_point, &job, &description, arguments.resume)?;
    let mut steps_kept = saved.as_ref().map_or(0, |saved| saved.steps);
    let start = saved.filter(|_| arguments.resume).unwrap_or_else(|| Progress::start(&noise));
    let mut skipped_blocks = start.skipped_blocks.clone();
    let mut phases = model.denoising_phases(&job, job.schedule.steps() - start.steps);
    phases.extend(writer.iter().flat_map(|_| model.decoding_phases(job.video_shape(), job.audio_shape(), job.size)));
    let mut itinerary = studio.plan(&model, &phases)?;

    let (mut runner, preview) = (studio.runner(&stop), arguments.preview());
    runner.prepare_decoder(&mut itinerary)?;
    let reporter = runner.options.reporter.clone();
    // Neither a picture nor a copy is worth an hour's work, so a failure to write them is only reported.
    let mut after_step = |step: Step| {
        skipped_blocks.clone_from(&step.progress.skipped_blocks);
        if step.progress.steps > steps_kept {
            match save_point.write(step.progress, &notes) {
                Ok(()) => steps_kept = step.progress.steps,
                Err(error) => reporter.warn(&format!("step {} is not kept for --resume: {error}", step.progress.steps)),
            }
        }
        if let Some(Err(error)) = preview.as_ref().map(|path| dipper_vae::sketch(&step.estimate()).write_png(path)) {
            reporter.warn(&error.to_string());
        }
        Ok(())
    };
    let outcome = dipper_video::denoise((&model, &job, &noise), start, &mut runner, &mut itinerary, &mut after_step)
        .and_then(|latents| {
            arguments.outputs.save_latents.iter().try_for_each(|path| latents.write(path, &notes))?;
            let Some(mut writer) = writer.take() else { return Ok(()) };
            dipper_video::decode(&model, &latents, job.size, &mut runner, &mut itinerary, &mut writer)?;
            Ok(writer.finish()?)
        });
    if outcome.is_err() && steps_kept > 0 {
        let (steps, path) = (job.schedule.steps(), save_point.path.display());
        note(format_args!(
            "{steps_kept} of {steps} steps are kept in {path}; the same command with --resume goes on from there"
        ));
    }
    outcome?;
    save_point.remove();
    if !skipped_blocks.is_empty() {
        note(format_args!("the blocks {skipped_blocks:?} were skipped"));
    }
    description["savers"]["skipped_blocks"] = json!(skipped_blocks);
    description["block_evaluations"] = json!(job.savings.block_evaluations());
    report(arguments, settings, description, runner)
}

/// Reads the model's configs and the inputs.
fn read_job(arguments: &Arguments) -> Result<(Model, Job, String)> {
    let prompt = arguments.prompt.text()?.context("give the prompt with -p or --prompt-file")?;
    Request::check_inputs(arguments.has_keyframes(), arguments.references.counts())?;
    let mut model = read_model(arguments, arguments.task())?;
    let clip = arguments.files.adapt(&mut model, &arguments.clip)?;
    let [first, last] =
        [&arguments.first_frame, &arguments.last_frame].map(|path| path.as_deref().map(Picture::read).transpose());
    let request = clip.request(prompt.clone());
    let request = Request {
        savers: arguments.savers.savers(),
        seed: arguments.seed,
        first_frame: first?,
        last_frame: last?,
        references: arguments.references.read(&model.geometry, request.frames, arguments.ref_video_short_edge)?,
        reference_image_short_edge: arguments.ref_image_short_edge,
        ..request
    };
    let job = Job::new(&model, &Tokenizer::read(&model.folder)?, request)?;
    job.notes.iter().for_each(|text| note(format_args!("note: {text}")));
    if arguments.seed > u32::MAX.into() {
        note(format_args!(
            "note: as in PyTorch, only a seed's low 32 bits count, so this is seed {}",
            arguments.seed as u32
        ));
    }
    let ([width, height], frames, steps, rows) = (job.size, job.frames, job.schedule.steps(), job.packing.rows());
    let seconds = frames as f64 / FRAME_RATE as f64;
    note(format_args!(
        "{}: {width}×{height}, {frames} frames ({seconds:.2} s), {steps} steps on {rows} rows",
        job.task.name()
    ));
    arguments.savers.announce(&job);
    Ok((model, job, prompt))
}

/// Reads the model's configs, and the headers of the files that stand in for its parts.
fn read_model(arguments: &Arguments, task: Task) -> Result<Model> {
    let (layout, files) = (arguments.layout.map(Into::into), arguments.files.open()?);
    Ok(Model::read(folders::locate_beside(&arguments.model, task, layout, Extent::Configs, &files)?, task)?)
}

/// The model's folder, with whatever weights it still lacks. A download resumes, so a signal may end it at once.
fn fetch(arguments: &Arguments, model: &Model, task: Task, extent: Extent, stop: &AtomicBool) -> Result<Folder> {
    let Folder { layout, files, .. } = &model.folder;
    let found = abruptly(stop, || folders::locate_beside(&arguments.model, task, Some(*layout), extent, files))?;
    Ok(Folder { path: found.path, ..model.folder.clone() })
}

/// The settings, for the files' metadata and for `--json`. Inputs are named without their folders.
fn describe(arguments: &Arguments, job: &Job, studio: &mut Studio) -> Value {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let inputs = json!({
        "seed": arguments.noise.is_none().then_some(arguments.seed), "noise": arguments.noise.as_deref().map(name),
        "first_frame": arguments.first_frame.as_deref().map(name), "last_frame": arguments.last_frame.as_deref().map(name),
        "references": arguments.references.paths().map(name).collect::<Vec<_>>(),
        "ref_image_short_edge": arguments.ref_image_short_edge, "ref_video_short_edge": arguments.ref_video_short_edge,
    });
    studio.describe(job, inputs)
}

/// What an earlier run of this very job has left. With `resume`, what other jobs have left is an error.
fn find_saved(save_point: &SavePoint, job: &Job, description: &Value, resume: bool) -> Result<Option<Progress>> {
    let saved = match save_point.read(job) {
        Err(error) if resume => return Err(error).context("cannot resume; without --resume the run starts again"),
        other => other.ok().flatten(),
    };
    match (&saved, resume) {
        (Some((saved, notes)), true) => {
            note(format_args!("going on after step {} of {}", saved.steps, job.schedule.steps()));
            // This is allowed, since the device may be what failed.
            let earlier: Value = notes.get("settings").and_then(|text| text.parse().ok()).unwrap_or_default();
            for key in ["device", "precision"] {
                if let Some(value) = earlier[key].as_str().filter(|value| description[key] != *value) {
                    note(format_args!("note: the kept steps had --{key} {value}, so the clip will differ a little"));
                }
            }
            let kept = &earlier["keep_bf16"];
            if kept.is_array() && earlier["precision"] == description["precision"] && *kept != description["keep_bf16"]
            {
                note("note: the kept steps had another --keep-bf16, so the clip will differ a little");
            }
        }
        (Some((saved, _)), false) => {
            note(format_args!("note: starting again, though --resume could go on after step {}", saved.steps))
        }
        (None, true) => {
            if let Some((path, notes)) = save_point.others().first() {
                let [prompt, settings] = ["prompt", "settings"].map(|key| notes.get(key).map_or("", String::as_str));
                anyhow::bail!(
                    "cannot resume: {} was made with another prompt or model, other inputs or other settings \
                     (\"{prompt:.200}\", {settings}); repeat those, or leave --resume out",
                    path.display()
                );
            }
            note("note: no step of this run is kept, so it starts at the first");
        }
        (None, false) => {}
    }
    Ok(saved.map(|(progress, _)| progress))
}

fn decode_alone(path: &Path, arguments: &Arguments, settings: &Settings) -> Result<()> {
    // Both transformers have the same decoders beside them.
    let task = folders::task_at_hand(&arguments.model, Task::Text, Extent::Decoders);
    let mut model = read_model(arguments, task)?;
    let (latents, notes) = Latents::read(path, &model.geometry)?;
    let mut studio = Studio::open(settings)?;
    let stop = stop_on_signal()?;
    let size @ [width, height] = enlarged_size(latents.size(&model.geometry), &notes, &model.geometry);
    let mut writer =
        arguments.outputs.open(size, &notes)?.context("name the clip with -o, or a folder with --frames-dir")?;
    let description = json!({
        "width": width, "height": height, "frames": latents.frames(&model.geometry),
        "device": studio.backend().device().kind.name(), "precision": studio.precision.unquantised().name(),
    });
    model.folder = fetch(arguments, &model, task, Extent::Decoders, &stop)?;
    let mut itinerary = studio.plan(&model, &model.decoding_phases(latents.video.shape, latents.audio.shape, size))?;
    let mut runner = studio.runner(&stop);
    dipper_video::decode(&model, &latents, size, &mut runner, &mut itinerary, &mut writer)?;
    writer.finish()?;
    report(arguments, settings, description, runner)
}

/// The size that latents were rendered small for, if their notes say so, and otherwise their own.
fn enlarged_size(own: [usize; 2], notes: &Notes, geometry: &Geometry) -> [usize; 2] {
    let settings: Value = notes.get("settings").and_then(|text| text.parse().ok()).unwrap_or_default();
    let is_rendered = settings["savers"]["render_width"] == own[0] && settings["savers"]["render_height"] == own[1];
    let is_edge = |edge: &usize| (1..=LONGEST_EDGE).contains(edge) && edge.is_multiple_of(geometry.edge_step());
    match ["width", "height"].map(|key| settings[key].as_u64().map(|edge| edge as usize).filter(is_edge)) {
        [Some(width), Some(height)] if is_rendered => [width, height],
        _ => own,
    }
}

fn report(arguments: &Arguments, settings: &Settings, mut description: Value, runner: Runner) -> Result<()> {
    let seconds: f64 = runner.reports.iter().map(|phase| phase.seconds).sum();
    let profile = Profile::new(runner.reports, runner.backend.device().kind != dipper_ops::DeviceKind::Cpu);
    if settings.profile && !settings.json {
        note(&profile);
    }
    let written = arguments.outputs.named();
    if !settings.json {
        note(format_args!("done in {seconds:.1} s"));
        return Ok(written.iter().filter_map(|(_, path)| *path).try_for_each(|path| print(path.display()))?);
    }
    written.iter().for_each(|(key, path)| description[*key] = json!(path.map(Path::to_string_lossy)));
    (description["seconds"], description["profile"]) = (json!(seconds), json!(profile));
    Ok(print(description)?)
}
