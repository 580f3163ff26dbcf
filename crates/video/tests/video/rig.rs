//! Runs whole jobs for tests.

use std::path::Path;
use std::sync::atomic::AtomicBool;

use dipper_golden::{Hardware, Rig, Suite, Trace};
use dipper_media::{Footage, Picture, Sound};
use dipper_network::Layout;
use dipper_prompt::Tokenizer;
use dipper_stream::Precision;
use dipper_video::files::folders;
use dipper_video::{Itinerary, Job, Latents, Model, Noise, Progress, Reference, Report, Request, Result, Runner, Step};
use serde_json::Value;
use tempfile::TempDir;

/// The request of an end-to-end case, whose reference videos are on their canvas already.
pub fn request(suite: &Suite, case: &Value) -> Request {
    let number = |key: &str| case[key].as_u64().map(|number| number as usize);
    let picture = |file: &Value| file.is_string().then(|| Picture::read(&suite.path(file)).unwrap());
    let sound = |file: &Value| file.is_string().then(|| Sound::read(&suite.path(file), 60.0).unwrap());
    let reference = |entry: &Value| match entry["type"].as_str().unwrap() {
        "image" => Reference::Image(picture(&entry["image"]).unwrap()),
        "audio" => Reference::Audio(sound(&entry["audio"]).unwrap()),
        _ => Reference::Video(Footage { frames: suite.frames(entry), sound: sound(&entry["audio"]) }),
    };
    Request {
        width: number("width"),
        height: number("height"),
        frames: number("frames").unwrap(),
        steps: number("steps").unwrap(),
        seed: case["seed"].as_u64().unwrap(),
        first_frame: picture(&case["first_frame"]),
        last_frame: picture(&case["last_frame"]),
        references: case["references"].as_array().into_iter().flatten().map(reference).collect(),
        reference_image_short_edge: number("reference_image_short_edge").unwrap_or(2048),
        ..Request::new(case["prompt"].as_str().unwrap())
    }
}

/// The request of one of the project's own cases.
pub fn fixture_request(name: &str) -> Request {
    let suite = Suite::fixture();
    request(&suite, suite.end_to_end().iter().find(|case| case["name"] == name).unwrap())
}

/// A copy of the project's checkpoint that a test may damage.
pub fn fixture_copy() -> TempDir {
    fn copy(from: &Path, to: &Path) {
        std::fs::create_dir_all(to).unwrap();
        for entry in from.read_dir().unwrap().map(|entry| entry.unwrap()) {
            let (from, to) = (entry.path(), to.join(entry.file_name()));
            if from.is_dir() { copy(&from, &to) } else { std::fs::write(to, std::fs::read(from).unwrap()).unwrap() }
        }
    }
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    copy(&Suite::fixture().model, folder.path());
    folder
}

/// A job with all that it needs to run.
pub struct Run {
    pub model: Model,
    pub job: Job,
    pub noise: Noise,
}

/// What a run gave.
pub struct Outcome {
    /// Those before the first step that was run, and after each.
    pub latents: Vec<Latents>,
    /// Where the run could have been taken up.
    pub pauses: Vec<Progress>,
    pub clip: Footage,
    pub trace: Trace,
    pub reports: Vec<Report>,
}

impl Run {
    pub fn new(folder: &Path, layout: Layout, request: Request) -> Self {
        let model = Model::read(folders::find(folder, request.task(), Some(layout)).unwrap(), request.task()).unwrap();
        let seed = request.seed;
        let job = Job::new(&model, &Tokenizer::read(&model.folder).unwrap(), request).unwrap();
        Self { noise: Noise::draw(&job, seed), model, job }
    }

    pub fn of_fixture(request: Request) -> Self {
        Self::new(&Suite::fixture().model, Layout::Diffusers, request)
    }

    pub fn on_cpu(&self) -> Result<Outcome> {
        self.on(&mut Rig::new(Hardware::Cpu, Precision::Exact))
    }

    pub fn on(&self, rig: &mut Rig) -> Result<Outcome> {
        self.from(Progress::start(&self.noise), rig)
    }

    /// The same without decoding.
    pub fn latents_on(&self, rig: &mut Rig) -> Result<Outcome> {
        self.through(Progress::start(&self.noise), rig, false)
    }

    pub fn from(&self, start: Progress, rig: &mut Rig) -> Result<Outcome> {
        self.through(start, rig, true)
    }

    pub fn through(&self, start: Progress, rig: &mut Rig, decodes: bool) -> Result<Outcome> {
        let Self { model, job, noise } = self;
        let mut phases = model.denoising_phases(job, job.schedule.steps() - start.steps);
        phases.extend(model.decoding_phases(job.video_shape(), job.audio_shape(), job.size));
        let mut itinerary = Itinerary::plan(&model.folder, &phases, rig.precision, rig.budget, rig.most_resident)?;
        let (mut trace, mut clip, stop) =
            (Trace::default(), Footage { frames: Vec::new(), sound: None }, AtomicBool::new(false));
        let (backend, options) = (rig.backend.as_mut(), rig.options.clone());
        let mut runner =
            Runner { backend, options, plain: Vec::new(), stop: &stop, probe: Some(&mut trace), reports: Vec::new() };
        let (mut latents, mut pauses) = (vec![start.latents.clone()], Vec::new());
        let mut keep = |step: Step| {
            latents.push(step.progress.latents.clone());
            pauses.push(step.progress.clone());
            Ok(())
        };
        let last = dipper_video::denoise((model, job, noise), start, &mut runner, &mut itinerary, &mut keep)?;
        if decodes {
            dipper_video::decode(model, &last, job.size, &mut runner, &mut itinerary, &mut clip)?;
        }
        let reports = runner.reports;
        assert_eq!(Some(&last), latents.last());
        Ok(Outcome { latents, pauses, clip, trace, reports })
    }
}

impl Outcome {
    pub fn last(&self) -> &Latents {
        self.latents.last().unwrap()
    }

    pub fn pixels(&self) -> Vec<u8> {
        self.clip.frames.iter().flat_map(|frame| &frame.pixels).copied().collect()
    }

    pub fn waveform(&self) -> Vec<f32> {
        self.clip.sound.as_ref().unwrap().channels.concat()
    }
}
