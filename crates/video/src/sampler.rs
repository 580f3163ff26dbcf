//! Euler steps from noise to a clip, on velocities that are evaluated or reused.

use dipper_network::Stage;
use dipper_vae::VideoLatent;

use crate::error::check_finite;
use crate::transformer::{Evaluator, Modulations, Rows};
use crate::{Error, Job, Latents, Noise, Result, packing};

/// How far a velocity is extrapolated at most, in distances between the two that it is made from.
const FURTHEST_EXTRAPOLATION: f32 = 2.0;

/// A run that is done, or whose next step evaluates the transformer.
#[derive(Clone, Debug)]
pub struct Progress {
    /// The steps that are done.
    pub steps: usize,
    /// The latents after them.
    pub latents: Latents,
    /// With velocity reuse, the velocity of the clip's rows in the last evaluation.
    pub velocity: Option<Rows>,
    /// The blocks that those steps left out.
    pub skipped_blocks: Vec<usize>,
}

impl Progress {
    /// A run before its first step.
    pub fn start(noise: &Noise) -> Self {
        Self { steps: 0, latents: noise.start.clone(), velocity: None, skipped_blocks: Vec::new() }
    }
}

/// What an evaluation, and the steps that reuse it, have just made.
pub struct Step<'a> {
    /// Where the run stands.
    pub progress: &'a Progress,
    job: &'a Job,
    /// The velocity of the clip's video rows.
    velocity: &'a [f32],
}

impl Step<'_> {
    /// The pictures' latent as it would end if the velocity held.
    pub fn estimate(&self) -> VideoLatent {
        let (video, remaining) = (&self.progress.latents.video, self.job.schedule.video[self.progress.steps]);
        let mut estimate = packing::video_latent(self.velocity, video.shape, self.job.geometry.patch);
        estimate.values.iter_mut().zip(&video.values).for_each(|(value, now)| *value = now + remaining * *value);
        estimate
    }
}

/// The velocity of the clip's rows that a step evaluated.
struct Evaluation {
    step: usize,
    velocity: Rows,
}

impl Evaluation {
    /// Carries its difference from an `earlier` one on to `step`, along each stream's own noise levels.
    fn extrapolate(&self, earlier: &Self, levels: [&[f32]; 2], step: usize) -> Rows {
        [0, 1].map(|stream| {
            let [first, second, now] = [earlier.step, self.step, step].map(|step| levels[stream][step]);
            let reach = ((now - second) / (second - first)).clamp(-FURTHEST_EXTRAPOLATION, FURTHEST_EXTRAPOLATION);
            let pairs = self.velocity[stream].iter().zip(&earlier.velocity[stream]);
            pairs.map(|(newer, older)| newer + reach * (newer - older)).collect()
        })
    }
}

/// Takes a job through its remaining steps. `rows` are those of its conditions, which no step changes.
pub(crate) fn sample(
    stage: &mut Stage,
    (job, evaluator, modulations): (&Job, &Evaluator, &Modulations),
    mut rows: Rows,
    mut progress: Progress,
    after_step: &mut dyn FnMut(Step) -> Result<()>,
) -> Result<Latents> {
    let (schedule, savings, patch) = (&job.schedule, &job.savings, job.geometry.patch);
    let (levels, starts) = ([&schedule.video[..], &schedule.audio[..]], rows.each_ref().map(Vec::len));
    rows[0].extend(packing::video_rows(&progress.latents.video, patch));
    rows[1].extend(packing::audio_rows(&progress.latents.audio));

    // The last two evaluations, if velocities are reused.
    let last_evaluated = savings.evaluations(0).take_while(|step| *step < progress.steps).last();
    let mut newer = last_evaluated.zip(progress.velocity.take()).map(|(step, velocity)| Evaluation { step, velocity });
    let mut older = None;
    for step in progress.steps..schedule.steps() {
        let name = format!("step {} of {}", step + 1, schedule.steps());
        let velocity = match (newer.as_ref().filter(|_| !savings.evaluates(step)), &older) {
            (Some(newer), Some(older)) => newer.extrapolate(older, levels, step),
            (Some(only), None) => only.velocity.clone(),
            (None, _) => {
                let table = modulations.table(&schedule.entries(step), evaluator.width());
                let mut velocity = evaluator.run(stage, step, &rows, &table)?;
                if velocity.iter().any(|values| check_finite(values, "").is_err()) {
                    let place = evaluator.find_fault(stage, step, &rows, &table)?;
                    return Err(Error::NotFinite(format!("{place} in {name}")));
                }
                velocity.iter_mut().zip(starts).for_each(|(values, start)| drop(values.drain(..start)));
                if savings.velocity_reuse > 1 {
                    older = newer.replace(Evaluation { step, velocity: velocity.clone() });
                }
                velocity
            }
        };
        for (stream, levels) in levels.into_iter().enumerate() {
            let (clip, stride) = (&mut rows[stream][starts[stream]..], levels[step] - levels[step + 1]);
            clip.iter_mut().zip(&velocity[stream]).for_each(|(value, velocity)| *value += stride * velocity);
            check_finite(clip, format_args!("the update after the last block in {name}"))?;
        }
        // Steps that reuse take next to no time, and a pause among them would have to keep all that they reuse.
        if savings.can_pause(step + 1) {
            let video = packing::video_latent(&rows[0][starts[0]..], job.video_shape(), patch);
            let audio = packing::audio_latent(&rows[1][starts[1]..], job.audio_shape());
            (progress.steps, progress.latents) = (step + 1, Latents { video, audio });
            progress.velocity = newer.as_ref().map(|newer| newer.velocity.clone());
            after_step(Step { progress: &progress, job, velocity: &velocity[0] })?;
        }
    }
    Ok(progress.latents)
}
