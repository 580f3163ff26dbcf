//! The phases of a clip, and what each asks of the machine.

use std::collections::HashMap;

use dipper_network::{Part, bytes_of};
use dipper_stream::Demand;
use dipper_stream::blocks::Needs;

use crate::packing::Source;
use crate::schedule::Class;
use crate::{Job, Model};

/// What an H.264 encoder holds for each pixel of a frame, with the frames that it looks ahead.
const ENCODER_BYTES_PER_PIXEL: u64 = 400;

/// A phase, in the order of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "`name` says what each is")]
pub enum Kind {
    VisionTower,
    LanguageModel,
    VideoEncoder,
    AudioEncoder,
    Refiner,
    Modulation,
    Denoising,
    AudioDecoder,
    VideoDecoder,
}

impl Kind {
    /// What users are told.
    pub fn name(self) -> &'static str {
        match self {
            Self::VisionTower => "looking at pictures",
            Self::LanguageModel => "reading the prompt",
            Self::VideoEncoder => "encoding pictures",
            Self::AudioEncoder => "encoding sound",
            Self::Refiner => "refining the prompt",
            Self::Modulation => "computing AdaLN",
            Self::Denoising => "denoising",
            Self::AudioDecoder => "decoding sound",
            Self::VideoDecoder => "decoding frames",
        }
    }
}

/// One network's turn on the device.
pub struct Phase<'a> {
    /// Which it is.
    pub kind: Kind,
    /// Its weights.
    pub part: &'a Part,
    /// Its other memory, with all that the run holds meanwhile.
    pub needs: Needs,
    /// Its multiply-adds.
    pub work: u64,
}

impl Model {
    /// The size on disk of the tensors that these phases read.
    pub fn stored_bytes(phases: &[Phase]) -> u64 {
        let size = |demand: Demand| {
            (demand.name, (demand.shape.iter().product::<usize>() * demand.dtype.bitsize() / 8) as u64)
        };
        phases.iter().flat_map(|phase| phase.part.demands()).map(size).collect::<HashMap<_, _>>().values().sum()
    }

    /// The phases that take a job through its last `steps` steps.
    pub fn denoising_phases(&self, job: &Job, steps: usize) -> Vec<Phase<'_>> {
        if steps == 0 {
            return Vec::new();
        }
        let (Self { prompt, transformer, video_vae, audio_vae, .. }, presentation) = (self, &job.presentation);
        let (clips, entries, tokens) =
            (job.visual_conditions(), job.schedule.distinct_entries(), presentation.ids.len());
        let sounds = job.conditions.iter().flat_map(|condition| &condition.sound);
        let samples: Vec<_> = sounds.map(|sound| sound.channels[0].len()).collect();

        // The embedding, the refined text, and the rows with their noise pass from phase to phase.
        let sizes = transformer.sizes;
        let rows = [
            [job.packing.count(Source::Video), sizes.patch_width()],
            [job.packing.count(Source::Audio), sizes.audio_channels],
        ];
        let carried = bytes_of(&[[tokens, sizes.text_width + sizes.block.width]]) + 3 * bytes_of(&rows);
        let mut phases = Vec::new();
        let mut add = |kind, part, needs: Needs, work| {
            phases.push(Phase { kind, part, needs: Needs { host: needs.host + carried, ..needs }, work });
        };
        let (vision, language) = (&prompt.vision, &prompt.language);
        if !clips.is_empty() {
            add(Kind::VisionTower, vision.part(), vision.needs(presentation), vision.work(presentation));
        }
        add(Kind::LanguageModel, language.part(), language.needs(presentation), language.work(presentation));
        if !clips.is_empty() {
            let encoder = &video_vae.encoder;
            add(Kind::VideoEncoder, encoder.part(), encoder.needs(&clips), encoder.work(&clips));
        }
        if !samples.is_empty() {
            let encoder = &audio_vae.encoder;
            add(Kind::AudioEncoder, encoder.part(), encoder.needs(&samples), encoder.work(&samples));
        }
        let (refiner, modulator, denoiser) = (&transformer.refiner, &transformer.modulator, &transformer.denoiser);
        add(Kind::Refiner, &refiner.part, refiner.needs(tokens), refiner.work(tokens));
        add(Kind::Modulation, &modulator.part, modulator.needs(&entries), modulator.work(&entries));
        let mut needs = denoiser.needs(&job.packing, Class::COUNT, steps);
        needs.host += bytes_of(&[modulator.result_shape(&entries)]);
        add(Kind::Denoising, &denoiser.part, needs, steps as u64 * denoiser.work(&job.packing));
        phases
    }

    /// The phases that decode latents of these shapes.
    pub fn decoding_phases(&self, video: [usize; 4], audio: [usize; 3]) -> Vec<Phase<'_>> {
        let (frames, sound) = (&self.video_vae.decoder, &self.audio_vae.decoder);
        let pixels = (video[2] * video[3] * self.geometry.video.pixels.pow(2)) as u64;
        let carried = bytes_of(&[[2, video.iter().product()], [4, audio[2] * self.geometry.hop]]);
        let with = |needs: Needs, more: u64| Needs { host: needs.host + carried + more, ..needs };
        vec![
            Phase {
                kind: Kind::AudioDecoder,
                part: sound.part(),
                needs: with(sound.needs(audio[2]), 0),
                work: sound.work(audio[2]),
            },
            Phase {
                kind: Kind::VideoDecoder,
                part: frames.part(),
                needs: with(frames.needs(video), ENCODER_BYTES_PER_PIXEL * pixels),
                work: frames.work(video),
            },
        ]
    }
}
