//! Ways to spend less on a clip, each at a cost in quality. None is part of the model; they follow h3.c, whose block
//! and step numbers for 50 blocks and 20 steps are shares here.

use std::fmt;
use std::ops::{Range, RangeInclusive};

use crate::geometry::Geometry;

/// The blocks that are never skipped: the first two and the last.
const ESSENTIAL_BLOCKS: usize = 3;
/// With so few steps, as turbo adapters take, each needs an evaluation of its own.
const FEW_STEPS: usize = 8;
/// The share of the clip's edges at which a draft is rendered, and the short edge that it keeps at least.
const DRAFT_SCALE: f64 = 0.625;
const DRAFT_SHORT_EDGE: f64 = 320.0;

/// A bundle of savers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Preset {
    /// Evaluates every third step, skips a fifth of the blocks, and renders small.
    Draft,
    /// Evaluates every second step, and skips a tenth of the blocks.
    Balanced,
    /// Saves nothing.
    Best,
}

impl Preset {
    /// What users call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Draft => "draft",
            Self::Balanced => "balanced",
            Self::Best => "best",
        }
    }
}

/// The savers that a user asks for. One that is not named is as the preset has it, or else off.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Savers {
    /// The bundle to start from.
    pub preset: Option<Preset>,
    /// Evaluate the transformer in one of so many steps, and extrapolate its velocity in the others.
    pub velocity_reuse: Option<usize>,
    /// Run the blocks in one of so many steps, and add the same change to the rows in the others.
    pub block_reuse: Option<usize>,
    /// Leave out so many blocks, those with the smallest gates.
    pub skip_blocks: Option<usize>,
    /// Whether the middle blocks see the clip's rows in pairs. No preset has it.
    pub token_reduction: bool,
    /// Render at this share of the width and height, and enlarge the frames.
    pub render_scale: Option<f64>,
}

impl Savers {
    /// The most that `velocity_reuse` may be.
    pub const MOST_VELOCITY_REUSE: usize = 3;
    /// The most that `block_reuse` may be.
    pub const MOST_BLOCK_REUSE: usize = 6;
    /// What `render_scale` may be.
    pub const RENDER_SCALES: RangeInclusive<f64> = 0.25..=1.0;

    /// Refuses what makes no sense with any model.
    pub(crate) fn check(&self) -> Result<(), String> {
        let reuses = [
            ("velocity", self.velocity_reuse, Self::MOST_VELOCITY_REUSE),
            ("block", self.block_reuse, Self::MOST_BLOCK_REUSE),
        ];
        for (name, interval, most) in reuses {
            if let Some(interval) = interval.filter(|interval| !(1..=most).contains(interval)) {
                return Err(format!("{name} reuse is {interval}; it must be from 1 to {most}"));
            }
        }
        if reuses.iter().all(|(_, interval, _)| *interval > Some(1)) {
            return Err("velocity reuse and block reuse both replace whole steps; choose one of them".into());
        }
        let (least, most) = Self::RENDER_SCALES.into_inner();
        match self.render_scale.filter(|scale| !Self::RENDER_SCALES.contains(scale)) {
            Some(scale) => Err(format!("the render scale is {scale}; it must be from {least} to {most}")),
            None => Ok(()),
        }
    }

    /// What they come to for a clip of this size, in so many steps through so many blocks.
    pub(crate) fn choose(
        &self,
        geometry: &Geometry,
        size: [usize; 2],
        steps: usize,
        blocks: usize,
    ) -> Result<Savings, String> {
        let short_edge = size[0].min(size[1]) as f64;
        let (interval, skipped_tenths, scale) = match self.preset {
            Some(Preset::Draft) => (3, 2, (DRAFT_SHORT_EDGE / short_edge).clamp(DRAFT_SCALE, 1.0)),
            Some(Preset::Balanced) => (2, 1, 1.0),
            Some(Preset::Best) | None => (1, 0, 1.0),
        };
        let block_reuse = self.block_reuse.unwrap_or(1);
        let interval = if steps > FEW_STEPS && block_reuse == 1 { interval } else { 1 };
        // The long edge follows the rounded short one, which keeps the shape best.
        let scale = geometry.edge(self.render_scale.unwrap_or(scale) * short_edge) as f64 / short_edge;
        let [render_width, render_height] = size.map(|edge| geometry.edge(scale * edge as f64));
        let savings = Savings {
            preset: self.preset,
            velocity_reuse: self.velocity_reuse.unwrap_or(interval),
            block_reuse,
            skip_blocks: self.skip_blocks.unwrap_or(skippable(blocks, skipped_tenths)),
            token_reduction: self.token_reduction,
            render_width,
            render_height,
            size,
            steps,
            blocks,
        };
        let (skipped, most) = (savings.skip_blocks, skippable(blocks, 3));
        if skipped > most {
            return Err(format!("{skipped} blocks cannot be skipped; this model has {blocks}, and can spare {most}"));
        }
        if savings.token_reduction && render_width == geometry.edge_step() {
            return Err(format!("token reduction finds no pairs in a width of {render_width}; leave it out"));
        }
        if savings.token_reduction && savings.paired_blocks(0).is_empty() {
            return Err(format!("token reduction needs middle blocks, and this model has {blocks}; leave it out"));
        }
        Ok(savings)
    }
}

/// So many tenths of the blocks, rounded up, as far as they may be skipped.
fn skippable(blocks: usize, tenths: usize) -> usize {
    (blocks * tenths).div_ceil(10).min(blocks.saturating_sub(ESSENTIAL_BLOCKS))
}

/// The savers that a job uses. See [`Savers`] for their meanings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Savings {
    /// The bundle that was named.
    pub preset: Option<Preset>,
    /// 1 if it is off.
    pub velocity_reuse: usize,
    /// 1 if it is off.
    pub block_reuse: usize,
    /// 0 if it is off.
    pub skip_blocks: usize,
    /// Whether it is on.
    pub token_reduction: bool,
    /// The width that the model makes.
    pub render_width: usize,
    /// The height that it makes.
    pub render_height: usize,
    #[serde(skip)]
    size: [usize; 2],
    #[serde(skip)]
    steps: usize,
    #[serde(skip)]
    blocks: usize,
}

impl Savings {
    /// The width and height that the model makes.
    pub fn render_size(&self) -> [usize; 2] {
        [self.render_width, self.render_height]
    }

    /// Whether any saver is on.
    pub fn any(&self) -> bool {
        self.interval() > 1 || self.skip_blocks > 0 || self.token_reduction || self.render_size() != self.size
    }

    fn interval(&self) -> usize {
        self.velocity_reuse.max(self.block_reuse)
    }

    /// Whether the blocks run in a step.
    pub(crate) fn evaluates(&self, step: usize) -> bool {
        step.is_multiple_of(self.interval()) || step + 1 == self.steps
    }

    /// The steps from `first` on in which they run.
    pub(crate) fn evaluations(&self, first: usize) -> impl Iterator<Item = usize> {
        (first..self.steps).filter(|step| self.evaluates(*step))
    }

    /// Whether a run can be taken up after so many steps: when it is done, or an evaluation comes next.
    pub(crate) fn can_pause(&self, steps_done: usize) -> bool {
        steps_done == self.steps || (steps_done < self.steps && self.evaluates(steps_done))
    }

    /// How often a block runs in the whole job.
    pub fn block_evaluations(&self) -> usize {
        self.evaluations(0).count() * (self.blocks - self.skip_blocks)
    }

    /// The blocks that see pairs in a step: of 50, those from 4 up to 40, and up to 30 in the later half of the steps.
    pub(crate) fn paired_blocks(&self, step: usize) -> Range<usize> {
        let end = if 2 * step < self.steps { 40 } else { 30 };
        if self.token_reduction { (self.blocks * 4).div_ceil(50)..self.blocks * end / 50 } else { 0..0 }
    }

    /// The blocks to skip, in order, given each one's strength.
    pub(crate) fn weakest_blocks(&self, strength: impl Fn(usize) -> f64) -> Vec<usize> {
        let mut candidates: Vec<_> = (2..self.blocks - 1).map(|block| (strength(block), block)).collect();
        candidates.sort_by(|first, second| first.0.total_cmp(&second.0));
        let mut weakest: Vec<_> = candidates[..self.skip_blocks].iter().map(|(_, block)| *block).collect();
        weakest.sort_unstable();
        weakest
    }

    /// As many blocks at even distances, which stand for those in a plan until AdaLN's gates are known.
    pub(crate) fn presumed_weakest_blocks(&self) -> Vec<usize> {
        (0..self.skip_blocks).map(|index| 2 + index * (self.blocks - ESSENTIAL_BLOCKS) / self.skip_blocks).collect()
    }

    /// What is likely to spoil the clip.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.token_reduction && self.velocity_reuse >= 3 && self.skip_blocks >= skippable(self.blocks, 2).max(1) {
            warnings.push(
                "token reduction with a velocity reuse of 3 and a fifth of the blocks skipped is reported to give \
                 colour ringing, outlines and ghosted limbs; leave one of the three out"
                    .into(),
            );
        }
        if self.interval() > 1 && self.steps <= FEW_STEPS {
            warnings.push(format!("with {FEW_STEPS} steps or fewer, each needs its own evaluation; leave reuse out"));
        }
        let stretch = (self.size[0] * self.render_height) as f64 / (self.size[1] * self.render_width) as f64;
        if stretch.ln().abs() > 0.05 {
            let ([width, height], [across, down]) = (self.size, self.render_size());
            warnings.push(format!(
                "{across}×{down} has another shape than {width}×{height}, so the frames are stretched; try another render scale"
            ));
        }
        warnings
    }
}

impl fmt::Display for Savings {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { velocity_reuse, block_reuse, skip_blocks, render_width, render_height, steps, blocks, .. } = *self;
        let all = [
            (velocity_reuse > 1, format!("velocity reuse {velocity_reuse}")),
            (block_reuse > 1, format!("block reuse {block_reuse}")),
            (skip_blocks > 0, format!("{skip_blocks} of {blocks} blocks skipped")),
            (self.token_reduction, "token reduction".into()),
            (self.render_size() != self.size, format!("rendered at {render_width}×{render_height}")),
            (!self.any(), "no saver".into()),
        ];
        let chosen: Vec<_> = all.into_iter().filter(|(is_on, _)| *is_on).map(|(_, text)| text).collect();
        let title = self.preset.map_or("savers".into(), |preset| format!("preset {}", preset.name()));
        let (done, whole) = (self.block_evaluations(), steps * blocks);
        write!(formatter, "{title}: {}; {done} of {whole} block evaluations", chosen.join(", "))
    }
}
