//! One evaluation of the transformer: noisy rows in, velocities out.
//!
//! Shape letters: `S` rows of the sequence, `L` of them text, `V` video and `A` audio, conditions included.

use dipper_checkpoint::Dtype;
use dipper_network::block::{Block, Scratch, Sequence, Steering};
use dipper_network::{Dense, Norm, Part, Result, Stage, UnitBuilder, bytes_of, rotary};
use dipper_ops::Tensor;
use dipper_ops::operations::{Duplicate, ModulatedNorm, Modulation};
use dipper_stream::Rounding;
use dipper_stream::blocks::Needs;

use super::{Names, Sizes};
use crate::packing::{Packing, Source};

/// The rows of the pictures `[V, patch width]` and of the sound `[A, channels]`, or their velocities.
pub type Rows = [Vec<f32>; 2];

/// The weights that every step uses.
pub struct Denoiser {
    /// The patch projections, the blocks, and the output layer.
    pub part: Part,
    sizes: Sizes,
    inputs: [Dense; 2],
    blocks: Vec<Block>,
    norm: Norm,
    outputs: [Dense; 2],
}

/// What stays on the device from step to step.
pub struct Workspace<'a> {
    packing: &'a Packing,
    /// `[L, width]`
    text: Tensor,
    /// The [`Rows`], which their velocities replace.
    rows: [Tensor; 2],
    /// `[S, width]`
    hidden: Tensor,
    angles: Tensor,
    choices: Tensor,
    /// `[vectors, entries, width]`
    table: Tensor,
    scratch: Scratch,
}

impl Denoiser {
    pub(super) fn new(names: &Names) -> Self {
        let (Names { layout, sizes, .. }, width) = (*names, names.sizes.block.width);
        let [mut first, mut last] = [Dtype::F32, Dtype::BF16].map(|dtype| UnitBuilder::new("", dtype, Rounding::Never));
        let inputs = [
            first.affine(layout.pick("proj_in", "video_patch_proj"), &[width, sizes.patch_width()]),
            first.affine(layout.pick("audio_proj_in", "audio_patch_proj"), &[width, sizes.audio_channels]),
        ];
        let (blocks, units): (_, Vec<_>) =
            (0..sizes.blocks).map(|index| names.block(names.block_prefix(index), Rounding::Any)).unzip();
        let norm = last.rms_norm(layout.pick("norm_out.norm", "final_layer.norm"), width, sizes.final_epsilon);
        last.dtype = Dtype::F32;
        let outputs = [
            last.affine(layout.pick("proj_out", "final_layer.video_out"), &[sizes.patch_width(), width]),
            last.affine(layout.pick("audio_proj_out", "final_layer.audio_out"), &[sizes.audio_channels, width]),
        ];
        Self {
            part: names.part([vec![first.unit], units, vec![last.unit]].concat()),
            sizes,
            inputs,
            blocks,
            norm,
            outputs,
        }
    }

    /// The tensors of a [`Workspace`], in its order.
    fn buffers(&self, packing: &Packing, entries: usize) -> [[usize; 2]; 7] {
        let (sizes, rows, width) = (&self.sizes, packing.rows(), self.sizes.block.width);
        [
            [packing.count(Source::Text), width],
            [packing.count(Source::Video), sizes.patch_width()],
            [packing.count(Source::Audio), sizes.audio_channels],
            [rows, width],
            [rows, 6 * sizes.frequencies],
            [rows, 1],
            [sizes.modulation_vectors() * entries, width],
        ]
    }

    /// What so many steps take, whose rows choose among `entries` entries.
    pub fn needs(&self, packing: &Packing, entries: usize, steps: usize) -> Needs {
        let buffers @ [text, video, audio, _, angles, _, table] = self.buffers(packing, entries);
        let device = bytes_of(&buffers) + bytes_of(&self.sizes.block.scratch(packing.rows()));
        // The sampler holds the rows, their velocities, and both again as latents.
        Needs { device, host: bytes_of(&[text, angles, table]) + 4 * bytes_of(&[video, audio]), passes: steps }
    }

    /// The multiply-adds of a step.
    pub fn work(&self, packing: &Packing) -> u64 {
        self.blocks.len() as u64 * self.sizes.block.work(packing.rows())
    }

    /// Puts what no step changes on the device. `text` is the refiner's result.
    pub fn prepare<'a>(
        &self,
        stage: &mut Stage,
        packing: &'a Packing,
        entries: usize,
        text: &[f32],
    ) -> Result<Workspace<'a>> {
        let [refined, video, audio, hidden, angles, choices, table] =
            self.buffers(packing, entries).map(|shape| stage.allocate(shape));
        let workspace = Workspace {
            packing,
            text: refined?,
            rows: [video?, audio?],
            hidden: hidden?,
            angles: angles?,
            choices: choices?,
            table: table?,
            scratch: Scratch::new(stage, self.sizes.block, packing.rows())?,
        };
        let frequencies = rotary::frequencies(self.sizes.rotary_base, self.sizes.frequencies);
        stage.write(workspace.angles, &rotary::by_axis(packing.positions.iter().copied(), &frequencies))?;
        stage.write(workspace.text, text)?;
        stage.backend.write_words(workspace.choices, &packing.choices)?;
        Ok(workspace)
    }

    /// The velocities of `rows` under a step's table of modulations.
    pub fn run(&self, stage: &mut Stage, workspace: &Workspace, rows: &Rows, table: &[f32]) -> Result<Rows> {
        self.embed(stage, workspace, rows, table)?;
        (0..self.blocks.len()).try_for_each(|index| self.run_block(stage, workspace, index))?;
        self.project(stage, workspace)
    }

    /// Repeats a step whose velocities were not finite, looking after each block, and names the first to fail.
    pub fn find_fault(&self, stage: &mut Stage, workspace: &Workspace, rows: &Rows, table: &[f32]) -> Result<String> {
        const ROWS_AT_ONCE: usize = 256;
        let hidden = workspace.hidden;
        let is_finite = |stage: &mut Stage| -> Result<bool> {
            for first in (0..hidden.rows()).step_by(ROWS_AT_ONCE) {
                let values = stage.fetch(hidden.slice(first..hidden.rows().min(first + ROWS_AT_ONCE)))?;
                if !values.iter().all(|value| value.is_finite()) {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        self.embed(stage, workspace, rows, table)?;
        if !is_finite(stage)? {
            return Ok("the projections before block 0".into());
        }
        for index in 0..self.blocks.len() {
            self.run_block(stage, workspace, index)?;
            if !is_finite(stage)? {
                return Ok(format!("block {index}"));
            }
        }
        let repeats = self.project(stage, workspace)?.iter().flatten().any(|value| !value.is_finite());
        Ok(if repeats { "the output layer" } else { "a block that did not fail again" }.into())
    }

    fn embed(&self, stage: &mut Stage, workspace: &Workspace, rows: &Rows, table: &[f32]) -> Result<()> {
        stage.write(workspace.table, table)?;
        workspace.rows.iter().zip(rows).try_for_each(|(tensor, values)| stage.write(*tensor, values))?;
        let held = stage.enter(0)?;
        for run in &workspace.packing.runs {
            let (source_rows, output) = (run.source_rows.clone(), workspace.hidden.slice(run.rows.clone()));
            match stream_of(run.source) {
                None => stage.record(Duplicate { input: workspace.text.slice(source_rows), output })?,
                Some(stream) => stage
                    .record(self.inputs[stream].bind(&held).apply(workspace.rows[stream].slice(source_rows), output))?,
            }
        }
        stage.show(format_args!("packed"), workspace.hidden)
    }

    /// Takes the rows through one block.
    pub fn run_block(&self, stage: &mut Stage, workspace: &Workspace, index: usize) -> Result<()> {
        let Workspace { hidden, angles, choices, scratch, .. } = *workspace;
        let steering = Some(Steering { choices, table: self.vectors(workspace, 6 * index, 6) });
        let (block, sequence) = (&self.blocks[index], Sequence { hidden, angles: Some(angles), steering });
        let held = stage.enter(1 + index)?;
        stage.record(block.attention(&held, &scratch, sequence))?;
        stage.show(format_args!("block.{index}.attended"), hidden)?;
        stage.record(block.feed_forward(&held, &scratch, sequence))?;
        stage.show(format_args!("block.{index}"), hidden)
    }

    fn project(&self, stage: &mut Stage, workspace: &Workspace) -> Result<Rows> {
        let Workspace { hidden, choices, rows: velocities, .. } = *workspace;
        let (held, room) = (stage.enter(1 + self.blocks.len())?, workspace.scratch.buffers[0]);
        let [shifts, scales] = [0, 1].map(|vector| self.vectors(workspace, 6 * self.blocks.len() + vector, 1));
        let chunk = room.size() / hidden.width();
        for run in &workspace.packing.runs {
            let Some(stream) = stream_of(run.source) else { continue };
            for first in (0..run.rows.len()).step_by(chunk) {
                let within = |start: usize| start + first..start + run.rows.len().min(first + chunk);
                let (rows, output) = (within(run.rows.start), velocities[stream].slice(within(run.source_rows.start)));
                let modulation = Some(Modulation { choices: choices.slice(rows.clone()), shifts, scales });
                let normal = room.view(rows.len(), hidden.width());
                stage.record(ModulatedNorm {
                    input: hidden.slice(rows),
                    norm: self.norm.bind(&held),
                    modulation,
                    output: normal,
                })?;
                stage.record(self.outputs[stream].bind(&held).apply(normal, output))?;
            }
        }
        stage.show(format_args!("video_velocity"), velocities[0])?;
        stage.show(format_args!("audio_velocity"), velocities[1])?;
        Ok([stage.fetch(velocities[0])?, stage.fetch(velocities[1])?])
    }

    /// `[count, entries, width]` of the step's table.
    fn vectors(&self, workspace: &Workspace, first: usize, count: usize) -> Tensor {
        let entries = workspace.table.rows() / self.sizes.modulation_vectors();
        workspace.table.slice(first * entries..(first + count) * entries)
    }
}

/// Which of the [`Rows`] a source is, unless it is the text.
fn stream_of(source: Source) -> Option<usize> {
    [Source::Video, Source::Audio].iter().position(|other| *other == source)
}
