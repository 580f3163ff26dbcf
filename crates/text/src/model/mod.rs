//! A loaded model, and the calls that run it.

mod decoder;
mod images;
mod scratch;
mod sequence;
mod snapshot;
mod step;

use std::sync::Arc;

use dipper_stream::plan::BULK_PROMPT;
use dipper_stream::{Devices, Library, LoadOptions, Plan, Reporter, Residence};
use images::Eyes;
pub use images::Placed;
pub(crate) use scratch::{Scratch, ScratchShape};
pub use sequence::Sequence;
pub use step::Step;

use crate::{Architecture, Error, Probe, Result};

/// One sequence's tokens for a step.
pub struct Input<'a> {
    /// The sequence.
    pub sequence: &'a mut Sequence,
    /// Its next tokens; at least one.
    pub ids: &'a [u32],
}

/// A function that takes one position's logits.
pub type LogitSink<'a> = &'a mut dyn FnMut(&[f32]);

/// Which positions' logits a prompt gives.
pub enum Logits<'a> {
    /// The last one's.
    Last,
    /// Every one's, in order, to a function.
    Each(LogitSink<'a>),
}

/// A decoder with its weights and devices.
///
/// After a device or a read has failed, its sequences are undefined.
pub struct Model {
    architecture: Arc<Architecture>,
    scratch_shape: ScratchShape,
    /// The CPU's and the GPU's, made when first needed.
    scratch: [Option<Scratch>; 2],
    /// `[rows, vocabulary]`: the latest logits.
    logits: Vec<f32>,
    /// Ids and angles on their way to a device.
    words: Vec<u32>,
    eyes: Option<Eyes>,
    reporter: Arc<dyn Reporter>,
    /// Before the weights, so that a GPU stops reading host memory before that is freed.
    devices: Devices,
    residence: Residence,
}

impl Model {
    /// Loads the weights of `library`, which was opened with this architecture's units, as `plan` says.
    pub fn load(
        architecture: Arc<Architecture>,
        library: Library,
        plan: Plan,
        mut devices: Devices,
        options: &LoadOptions,
    ) -> Result<Self> {
        let residence = Residence::load(library, plan, &mut devices, options)?;
        Ok(Self {
            scratch_shape: ScratchShape::of(&architecture),
            architecture,
            scratch: [None, None],
            logits: Vec::new(),
            words: Vec::new(),
            eyes: None,
            reporter: options.reporter.clone(),
            devices,
            residence,
        })
    }

    /// What the model is.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// Its weights, with their plan and their traffic.
    pub fn residence(&self) -> &Residence {
        &self.residence
    }

    /// See [`Residence::set_cpu_share`].
    pub fn set_cpu_share(&mut self, share: Option<f64>) -> bool {
        self.residence.set_cpu_share(share)
    }

    /// Its devices, with their counters.
    pub fn devices(&mut self) -> &mut Devices {
        &mut self.devices
    }

    /// Reads a prompt of one or more tokens, layer by layer in chunks as long as the plan allows, and returns the last
    /// position's logits.
    pub fn prefill(
        &mut self,
        sequence: &mut Sequence,
        ids: &[u32],
        mut logits: Logits,
        mut probe: Option<&mut dyn Probe>,
    ) -> Result<&[f32]> {
        self.admit(sequence, ids)?;
        // Chunks of nearly equal length, since a short last one would read nearly as many experts as the others.
        let chunks = ids.len().div_ceil(self.residence.plan().chunk);
        let (length, layers) = (ids.len().div_ceil(chunks), self.architecture.layers.len());
        for (index, chunk) in ids.chunks(length).enumerate() {
            let inputs = &mut [Input { sequence, ids: chunk }];
            let wants_logits = (index + 1) * length >= ids.len() || matches!(logits, Logits::Each(_));
            let mut step = self.begin(inputs, ids.len() >= BULK_PROMPT, wants_logits)?;
            while step.layers_done() < layers {
                self.advance(&mut step, inputs, probe.as_mut().map(|probe| &mut **probe as _))?;
                let done = index * length * layers + step.layers_done() * chunk.len();
                self.reporter.progress("reading the prompt", done as u64, (ids.len() * layers) as u64);
            }
            self.end(step, inputs, &mut logits)?;
        }
        Ok(&self.logits)
    }

    /// Takes one step for several sequences, which share every read of the weights, and returns each one's last logits,
    /// `[inputs, vocabulary]`. All tokens together must fit in the plan's chunk.
    pub fn decode(&mut self, inputs: &mut [Input]) -> Result<&[f32]> {
        let step = self.begin(inputs, false, true)?;
        self.end(step, inputs, &mut Logits::Last)
    }

    fn admit(&mut self, sequence: &mut Sequence, ids: &[u32]) -> Result<()> {
        if ids.is_empty() {
            return Err(Error::Backend(dipper_ops::Error::Arguments("a sequence was given no tokens".into())));
        }
        self.architecture.check_ids(ids)?;
        self.reserve(sequence, ids.len())
    }
}
