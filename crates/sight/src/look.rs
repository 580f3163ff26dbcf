//! The tower's pass over one picture: MoonViT's blocks, then the projector.
//!
//! Reference: `modeling_kimi_k3.py` in `moonshotai/Kimi-K3`. Shape letters: `N` patches, `C` patches of a chunk, `d` a
//! head's width. The patches come cell by cell, which attention cannot tell, so joining them moves nothing.

use std::ops::Range;
use std::sync::Arc;

use dipper_network::block::{Block, Layers, Scratch, Sequence};
use dipper_network::{Stage, Watcher, positions, rotary};
use dipper_ops::operations::{Activate, Attention, Epilogue, Function, Linear, ModulatedNorm, Rotate};
use dipper_ops::{Backend, Tensor};
use dipper_stream::blocks::BlockPlan;
use dipper_stream::{Held, LoadOptions, Silent};

use crate::config::Sizes;
use crate::{Image, Patches, Result, Tower};

/// Moonshot's code fixes it.
const ROTARY_BASE: f64 = 10_000.0;
/// Longer chunks would only take memory.
const CHUNK: usize = 4096;

pub(crate) struct Buffers {
    /// `[N, width]`
    hidden: Tensor,
    /// `[N, d]`
    angles: Tensor,
    /// `[N, heads · d]`
    keys: Tensor,
    values: Tensor,
    /// Room for a chunk's pixels, for its cells or for its tokens.
    ends: Tensor,
    /// `[cells of a chunk, the decoder's width]`
    tokens: Tensor,
    scratch: Scratch,
    /// `C`, in whole cells.
    chunk: usize,
}

impl Buffers {
    /// The shapes of its tensors in their order, and `C`.
    pub fn shapes(sizes: &Sizes, patches: usize) -> ([[usize; 2]; 6], usize) {
        let (shape, [_, key_width]) = (sizes.shape, sizes.shape.attention_widths());
        let cells = patches.min(CHUNK) / sizes.patches_per_cell();
        let chunk = cells * sizes.patches_per_cell();
        let ends = (chunk * sizes.patch_width().max(shape.width)).max(cells * sizes.output_width);
        (
            [
                [patches, shape.width],
                [patches, shape.head_width],
                [patches, key_width],
                [patches, key_width],
                [1, ends],
                [cells, sizes.output_width],
            ],
            chunk,
        )
    }

    fn new(stage: &mut Stage, sizes: &Sizes, patches: usize) -> Result<Self> {
        let (shapes, chunk) = Self::shapes(sizes, patches);
        let [hidden, angles, keys, values, ends, tokens] = shapes.map(|shape| stage.allocate(shape));
        let scratch = Scratch::new(stage, sizes.shape, chunk)?;
        Ok(Self {
            hidden: hidden?,
            angles: angles?,
            keys: keys?,
            values: values?,
            ends: ends?,
            tokens: tokens?,
            scratch,
            chunk,
        })
    }

    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        let patches = self.hidden.rows();
        (0..patches).step_by(self.chunk).map(move |start| start..patches.min(start + self.chunk))
    }
}

struct Unwatched;

impl Watcher for Unwatched {}

impl Tower {
    /// A picture's rows `[tokens, the decoder's width]`. The plan is from [`reserve`](Self::reserve).
    pub fn look(
        &self,
        image: &Image,
        plan: &BlockPlan,
        backend: &mut dyn Backend,
        options: &LoadOptions,
    ) -> Result<Vec<f32>> {
        let quiet = LoadOptions { keep_cache: false, reporter: Arc::new(Silent), ..options.clone() };
        let mut watcher = Unwatched;
        let stage = &mut Stage::open(self.library()?, plan.clone(), backend, &quiet, &mut watcher)?;
        let buffers = Buffers::new(stage, &self.sizes, image.tokens() * self.sizes.patches_per_cell())?;
        self.embed(stage, &buffers, &image.patches()?)?;
        let depth = self.blocks.len();
        for (done, block) in (1..).zip(&self.blocks) {
            let held = stage.enter(done)?;
            self.block(stage, &buffers, block, &held)?;
            options.reporter.progress("looking at an image", done as u64, depth as u64);
        }
        let held = stage.enter(depth + 1)?;
        let mut rows = Vec::with_capacity(image.tokens() * self.sizes.output_width);
        for patches in buffers.chunks() {
            let tokens = self.project(stage, &buffers, &held, buffers.hidden.slice(patches))?;
            rows.extend(stage.fetch(tokens)?);
        }
        Ok(rows)
    }

    /// `hidden = position + projection(patch)`, and the angles.
    fn embed(&self, stage: &mut Stage, buffers: &Buffers, picture: &Patches) -> Result<()> {
        let (Sizes { shape, merge, .. }, grid) = (self.sizes, picture.grid);
        let (held, table) = (stage.enter(0)?, stage.vector(&self.positions)?);
        let frequencies = rotary::frequencies(ROTARY_BASE, shape.head_width / 4);
        for patches in buffers.chunks() {
            let (mut pixels, mut positions, mut angles) = (Vec::new(), Vec::new(), Vec::new());
            for patch in patches.clone() {
                let (cell, within, cells_across) = (patch / (merge * merge), patch % (merge * merge), grid[1] / merge);
                let [row, column] =
                    [cell / cells_across * merge + within / merge, cell % cells_across * merge + within % merge];
                picture.push([row, column], &mut pixels);
                self.push_position(&table, [row, column], grid, &mut positions);
                rotary::push_row(
                    &mut angles,
                    frequencies.iter().flat_map(|rate| [column as f32 * rate, row as f32 * rate]),
                );
            }
            let (input, output) =
                (buffers.ends.view(patches.len(), self.sizes.patch_width()), buffers.hidden.slice(patches.clone()));
            stage.write(buffers.angles.slice(patches), &angles)?;
            stage.write(input, &pixels)?;
            stage.write(output, &positions)?;
            stage.record(Linear {
                input,
                weights: held[self.embedding.matrix],
                epilogue: Epilogue::Accumulate,
                output,
            })?;
        }
        Ok(())
    }

    /// Appends the position table's value at a place, as if the table were stretched over the `grid`, edge on edge.
    fn push_position(&self, table: &[f32], place: [usize; 2], grid: [usize; 2], values: &mut Vec<f32>) {
        let (width, edges) = (self.sizes.shape.width, self.sizes.table);
        let exact = [0, 1].map(|axis| (place[axis] as f64 + 0.5) * edges[axis] as f64 / grid[axis] as f64 - 0.5);
        positions::push_between(table, edges, width, exact, values);
    }

    /// Only the attention half is not H3's: it turns neighbouring channels, and keeps no more than a chunk's queries.
    fn block(&self, stage: &mut Stage, buffers: &Buffers, block: &Block, held: &Held) -> Result<()> {
        let (shape, Buffers { hidden, keys, values, scratch, .. }) = (self.sizes.shape, buffers);
        let (heads, head_width, [narrow, wide, other, ..]) = (shape.heads, shape.head_width, scratch.buffers);
        let [query, key, value] = [0, 1, 2].map(|part| block.layers(Layers::Qkv)[part].bind(held));
        let normalise = |rows: &Range<usize>| ModulatedNorm {
            input: hidden.slice(rows.clone()),
            norm: block.norms[0].bind(held),
            modulation: None,
            output: narrow.view(rows.len(), shape.width),
        };
        let turn = |rows: &Range<usize>, target| Rotate {
            angles: buffers.angles.slice(rows.clone()),
            head_width,
            first: 0,
            interleaved: true,
            target,
        };
        for rows in buffers.chunks() {
            let norm = normalise(&rows);
            stage.record(norm)?;
            stage.record(key.apply(norm.output, keys.slice(rows.clone())))?;
            stage.record(value.apply(norm.output, values.slice(rows.clone())))?;
            stage.record(turn(&rows, keys.slice(rows.clone())))?;
        }
        for rows in buffers.chunks() {
            let (norm, [queries, output]) =
                (normalise(&rows), [wide, other].map(|room| room.view(rows.len(), keys.width())));
            stage.record(norm)?;
            stage.record(query.apply(norm.output, queries))?;
            stage.record(turn(&rows, queries))?;
            let (scale, keys, values) = (1.0 / (head_width as f32).sqrt(), *keys, *values);
            stage.record(Attention {
                query: queries,
                keys,
                values,
                heads,
                key_heads: heads,
                scale,
                causal: false,
                output,
            })?;
            let (hidden, weights) = (hidden.slice(rows), held[block.outputs[0].matrix]);
            stage.record(Linear { input: output, weights, epilogue: Epilogue::Accumulate, output: hidden })?;
            stage.record(block.feed_forward(held, scratch, Sequence { hidden, angles: None, steering: None }))?;
        }
        Ok(())
    }

    /// `norm(proj.2(gelu(proj.0(cell))))` for a chunk `[C, width]`, whose patches are normalised first.
    fn project(&self, stage: &mut Stage, buffers: &Buffers, held: &Held, chunk: Tensor) -> Result<Tensor> {
        let (projector, cells) = (&self.projector, chunk.rows() / self.sizes.patches_per_cell());
        let [joined, inner] =
            [buffers.ends, buffers.scratch.buffers[0]].map(|room| room.view(cells, chunk.size() / cells));
        let [projected, tokens] = [buffers.ends, buffers.tokens].map(|room| room.view(cells, self.sizes.output_width));
        let output = joined.view(chunk.rows(), chunk.width());
        stage.record(ModulatedNorm { input: chunk, norm: projector.before.bind(held), modulation: None, output })?;
        stage.record(projector.layers[0].bind(held).apply(joined, inner))?;
        stage.record(Activate { function: Function::Gelu, target: inner })?;
        stage.record(projector.layers[1].bind(held).apply(inner, projected))?;
        stage.record(ModulatedNorm {
            input: projected,
            norm: projector.after.bind(held),
            modulation: None,
            output: tokens,
        })?;
        Ok(tokens)
    }
}
