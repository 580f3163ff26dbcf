//! H3's diffusion transformer: one stack of blocks over text, pictures and sound together, steered by the timestep
//! through adaptive layer norm (Peebles and Xie, 2022). The reference is diffusers' `MiniMaxH3Transformer3DModel`.
//!
//! Its weights are used at three different rates, so they are three phases: the [`Refiner`] once for a prompt, the
//! [`Modulator`] once for a schedule, and the [`Denoiser`] in every step.

mod denoiser;
mod evaluator;
mod modulator;
mod pairing;
mod refiner;
mod single;
mod sizes;

use std::hash::Hash;

use dipper_checkpoint::{Dtype, Extent};
use dipper_network::block::{Block, ExpansionLayers, HeadNorms, QkvLayers};
use dipper_network::{Component, Folder, Layout, Part, QkvRows, UnitBuilder};
use dipper_stream::{Rounding, Unit};
use xxhash_rust::xxh3::Xxh3;

pub use denoiser::{Denoiser, Rows, Workspace};
pub(crate) use evaluator::Evaluator;
pub use modulator::{Modulations, Modulator};
pub use refiner::Refiner;
pub use single::Survey;
pub use sizes::{Sizes, TimeInput};

use crate::{Error, Result, Task};

/// The tensor that a pruned transformer has in place of the timestep's network.
const TIME_TABLE: &str = "adaln_t_table";

/// The transformer's three parts.
pub struct Transformer {
    /// What its config says.
    pub sizes: Sizes,
    /// Turns the prompt's embedding into rows.
    pub refiner: Refiner,
    /// Turns timesteps into shifts, scales and gates.
    pub modulator: Modulator,
    /// Turns noisy rows into velocities.
    pub denoiser: Denoiser,
}

impl Transformer {
    /// Reads the config of the transformer that serves `task`, or the header of the file that stands in for it.
    pub fn new(folder: &Folder, task: Task) -> Result<Self> {
        let (layout, [location, stem]) =
            (folder.layout_of(Component::Transformer), Self::location(folder.layout, task));
        let sizes = match folder.files.get(&Component::Transformer) {
            Some(file) => single::sizes(folder, task, file)?,
            None => Sizes::read(&folder.config(&format!("{location}/config.json"))?, layout)?,
        };
        let names = Names { layout, qkv_rows: folder.qkv_rows(), location, stem, sizes };
        Ok(Self {
            sizes,
            refiner: Refiner::new(&names),
            modulator: Modulator::new(&names),
            denoiser: Denoiser::new(&names),
        })
    }

    /// A number that tells its weights from another model's or a fine-tuned copy's, wherever they lie. It is made from
    /// the start of a matrix of each block that both layouts store alike, and from the adapters and single files.
    pub(crate) fn fingerprint(&self, folder: &Folder) -> Result<u64> {
        const SAMPLE_BYTES: u64 = 1 << 16;
        let (part, layer) = (&self.denoiser.part, attention_output_name(folder.layout_of(Component::Transformer)));
        let names: Vec<_> = part.demands().map(|demand| demand.name).filter(|name| name.contains(layer)).collect();
        let is_sampled = |name: &str| names.iter().any(|other| other == name);
        let checkpoint = folder.checkpoint(part, is_sampled)?;
        let mut hasher = Xxh3::new();
        for name in &names {
            let extent = checkpoint.tensor(name)?.extent;
            let mut sample = vec![0; extent.length.min(SAMPLE_BYTES) as usize];
            checkpoint.read_into(Extent { length: sample.len() as u64, ..extent }, &mut sample)?;
            hasher.update(&sample);
        }
        if self.denoiser.quantises_attention {
            hasher.update(b"attention in 8 bits");
        }
        folder.updates.key().iter().for_each(|key| key.hash(&mut hasher));
        // Another autoencoder may be just what a run that failed in decoding needs.
        for (component, file) in folder.files.range(..=Component::TextEncoder) {
            let length = file.path.metadata().map_err(|error| Error::file(&file.path, error))?.len();
            (component, length, file.qkv_rows).hash(&mut hasher);
        }
        Ok(hasher.digest())
    }

    /// Its folder, and the stem of its files' names.
    pub fn location(layout: Layout, task: Task) -> [&'static str; 2] {
        let diffusers = if task == Task::References { "transformer_ref" } else { "transformer" };
        layout.pick([diffusers, "diffusion_pytorch_model"], ["transformer", "model"])
    }
}

fn attention_output_name(layout: Layout) -> &'static str {
    layout.pick("attn.to_out.0", "attn.out_proj")
}

/// What the three parts need in order to name their weights.
#[derive(Clone, Copy)]
struct Names {
    layout: Layout,
    qkv_rows: QkvRows,
    location: &'static str,
    stem: &'static str,
    sizes: Sizes,
}

impl Names {
    fn part(&self, units: Vec<Unit>) -> Part {
        Part { component: Component::Transformer, folder: self.location, stem: self.stem, units }
    }

    fn block_prefix(&self, index: usize) -> String {
        format!("{}.{index}.", self.layout.pick("transformer_blocks", "blocks"))
    }

    /// A block of the refiner or of the denoiser.
    fn block(&self, prefix: String, rounding: Rounding) -> (Block, Unit) {
        let (Self { layout, sizes, .. }, shape) = (self, self.sizes.block);
        let (width, [heads_width, _]) = (shape.width, shape.attention_widths());
        let mut weights = UnitBuilder::new(prefix, Dtype::BF16, rounding);
        let qkv = match layout {
            Layout::Diffusers => QkvLayers::Apart(
                ["attn.to_q", "attn.to_k", "attn.to_v"].map(|name| weights.linear(name, &[heads_width, width])),
            ),
            Layout::Original if self.qkv_rows == QkvRows::Stacked => {
                QkvLayers::Apart(weights.stacked("attn.qkv_proj", &[3 * heads_width, width], false))
            }
            Layout::Original => QkvLayers::Interleaved(weights.linear("attn.qkv_proj", &[3 * heads_width, width])),
        };
        let gains =
            layout.pick(["attn.norm_q.weight", "attn.norm_k.weight"], ["attn.q_norm.weight", "attn.k_norm.weight"]);
        let gains = gains.map(|name| weights.vector(name, shape.head_width));
        let attention_output = weights.linear(attention_output_name(*layout), &[width, heads_width]);
        let [first, second] =
            weights.stacked(layout.pick("ff.net.0.proj", "mlp.fc1"), &[2 * shape.inner_width, width], false);
        let [gate, up] = layout.pick([second, first], [first, second]);
        let block = Block {
            norms: ["norm1", "norm2"].map(|name| weights.rms_norm(name, width, sizes.epsilon)),
            qkv,
            head_norms: Some(HeadNorms { gains: Some(gains), epsilon: sizes.head_epsilon }),
            expansion: ExpansionLayers::Gated { gate, up },
            outputs: [
                attention_output,
                weights.linear(layout.pick("ff.net.2", "mlp.fc2"), &[width, shape.inner_width]),
            ],
            gates: None,
        };
        (block, weights.unit)
    }
}
