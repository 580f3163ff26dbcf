//! The random numbers of a run, as diffusers draws them from PyTorch's CPU generator.

use std::path::Path;

use rand_mt::Mt;

use crate::files::tensors::TensorReader;
use crate::{Job, Latents, Result, packing};

/// Every condition's posterior is drawn from a new generator with this seed, whatever the request's.
const POSTERIOR_SEED: u64 = 42;

/// Standard normal values in the order of `torch.randn`.
pub struct Generator(Mt);

impl Generator {
    /// As in PyTorch, only the seed's low 32 bits count.
    pub fn new(seed: u64) -> Self {
        Self(Mt::new(seed as u32))
    }

    /// One call's values. Uniform numbers are turned into normal ones in groups, and a ragged end is drawn again.
    pub fn normal(&mut self, count: usize) -> Vec<f32> {
        const GROUP: usize = 16;
        let mut values: Vec<f32> = (0..count.max(GROUP)).map(|_| self.uniform()).collect();
        values.chunks_exact_mut(GROUP).for_each(box_muller);
        if !values.len().is_multiple_of(GROUP) {
            let end = &mut values[count - GROUP..];
            end.fill_with(|| self.uniform());
            box_muller(end);
        }
        values.truncate(count);
        values
    }

    fn uniform(&mut self) -> f32 {
        (self.0.next_u32() & 0xff_ffff) as f32 / (1 << 24) as f32
    }
}

/// In `f64`, so that the last bits of one system's logarithm and sine hardly ever show.
fn box_muller(group: &mut [f32]) {
    let (radii, turns) = group.split_at_mut(group.len() / 2);
    for (first, second) in radii.iter_mut().zip(turns) {
        let radius = (-2.0 * f64::from(1.0 - *first).ln()).sqrt();
        let (sine, cosine) = (std::f64::consts::TAU * f64::from(*second)).sin_cos();
        (*first, *second) = ((radius * cosine) as f32, (radius * sine) as f32);
    }
}

/// All that is random in a run.
#[derive(Clone, Debug)]
pub struct Noise {
    /// The latents before the first step.
    pub start: Latents,
    /// For each visual condition, the noise of its posterior and that which is mixed in afterwards.
    pub conditions: Vec<[Vec<f32>; 2]>,
}

impl Noise {
    /// Draws a job's noise.
    pub fn draw(job: &Job, seed: u64) -> Self {
        let mut generator = Generator::new(seed);
        let sizes = job.visual_conditions().into_iter().map(|clip| job.geometry.video_shape(clip).iter().product());
        let conditions =
            sizes.map(|size| [Generator::new(POSTERIOR_SEED).normal(size), generator.normal(size)]).collect();
        let (video_shape, audio_shape) = (job.video_shape(), job.audio_shape());
        let video =
            dipper_vae::VideoLatent { shape: video_shape, values: generator.normal(video_shape.iter().product()) };
        // The sound's noise is drawn as rows.
        let audio = packing::audio_latent(&generator.normal(audio_shape.iter().product()), audio_shape);
        Self { start: Latents { video, audio }, conditions }
    }

    /// Reads it from a file with `video`, `audio`, and `cond.N.posterior` and `cond.N.augment` for each visual condition.
    pub fn read(path: &Path, job: &Job) -> Result<Self> {
        let mut file = TensorReader::open(path)?;
        let start = Latents::read_shaped(&mut file, job.video_shape(), job.audio_shape())?;
        let mut conditions = Vec::new();
        for (index, clip) in job.visual_conditions().into_iter().enumerate() {
            let shape = [&[1], &job.geometry.video_shape(clip)[..]].concat();
            let [posterior, augment] =
                ["posterior", "augment"].map(|kind| file.read(&format!("cond.{index}.{kind}"), &shape));
            conditions.push([posterior?, augment?]);
        }
        Ok(Self { start, conditions })
    }
}
