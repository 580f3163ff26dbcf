//! A mixture of experts, optionally with shared experts and with routed ones that work in a narrower latent space.

use dipper_ops::operations::{Activation, Add, Combine, Epilogue, Groups, Linear, Route, Scoring};
use dipper_ops::{Backend, Tensor};
use dipper_stream::experts::{Streamer, Wanted, Work};
use dipper_stream::{Held, StackId, VectorId};

use super::{Mlp, Pass, Span};
use crate::Result;

#[derive(Debug)]
pub(crate) struct Router {
    pub experts: usize,
    /// `k`
    pub chosen: usize,
    pub scoring: Scoring,
    pub groups: Option<Groups>,
    pub renormalise: bool,
    pub scale: f32,
    pub matrix: StackId,
    pub bias: Option<VectorId>,
}

impl Router {
    /// Brings choices to the host. They index the caches, so a device that has gone wrong must not get any further.
    fn read(&self, pass: &mut Pass, choices: Tensor) -> Result<Vec<u32>> {
        let mut ids = vec![0; choices.size()];
        pass.backend.read_words(choices, &mut ids)?;
        match ids.iter().find(|id| **id as usize >= self.experts) {
            Some(id) => Err(dipper_ops::Error::Failed(format!("it chose expert {id} of {}", self.experts)).into()),
            None => Ok(ids),
        }
    }

    /// Fills `choices` and `weights`, `[T, k]` each.
    fn forward(&self, pass: &mut Pass, input: Tensor, room: Tensor, choices: Tensor, weights: Tensor) -> Result<()> {
        let logits = pass.linear(input, self.matrix, room)?;
        let Self { scoring, groups, renormalise, scale, .. } = *self;
        let bias = self.bias.map(|bias| pass.weights[bias]);
        pass.record(Route { logits, scoring, bias, groups, renormalise, scale, choices, weights })
    }
}

/// The way into and out of the routed experts' space.
#[derive(Debug)]
pub(crate) struct Latent {
    pub down: StackId,
    pub norm: Option<VectorId>,
    pub epsilon: f32,
    pub up: StackId,
}

#[derive(Debug)]
pub(crate) struct Moe {
    pub router: Router,
    /// The width that routed experts read and write.
    pub width: usize,
    pub inner: usize,
    pub activation: Activation,
    pub latent: Option<Latent>,
    pub shared: Option<Mlp>,
}

/// Where experts come from when they are not held with their layer.
pub(crate) struct Supply<'a> {
    pub streamer: &'a mut Streamer,
    pub unit: usize,
    /// The CPU, if the layer runs on a GPU.
    pub helper: Option<&'a mut dyn Backend>,
    pub spans: &'a [Span<'a>],
    /// The next layer's router, and this layer's input `[T, D]` before its norm.
    pub lookahead: Option<(&'a Lookahead<'a>, Tensor)>,
}

/// A later layer's router. The running sum changes little from layer to layer, so applied to an earlier one it names most
/// of its experts while there is still time to read them.
pub(crate) struct Lookahead<'a> {
    pub unit: usize,
    pub router: &'a Router,
    pub norm: VectorId,
    pub epsilon: f32,
    pub weights: &'a Held,
}

impl Lookahead<'_> {
    /// Guesses `choices` `[T, k]` from a sum `source` `[T, D]`. It overwrites the work tensors and the scratch's `result`.
    fn guess(&self, pass: &mut Pass, source: Tensor, choices: Tensor) -> Result<()> {
        let [logits, weights] = pass.work([self.router.experts, self.router.chosen]);
        let pass = &mut Pass { backend: pass.backend, weights: self.weights, scratch: pass.scratch, rows: pass.rows };
        let input = pass.norm(source, self.norm, self.epsilon, pass.scratch.result)?;
        self.router.forward(pass, input, logits, choices, weights)
    }

    /// Starts reading the experts that it guesses, at a point of the step where no others are needed.
    pub fn prefetch(&self, pass: &mut Pass, source: Tensor, streamer: &mut Streamer) -> Result<()> {
        let choices = pass.scratch.choices.view(pass.rows, self.router.chosen);
        let mut predicted = Vec::new();
        if streamer.wants_prediction(choices.size()) {
            self.guess(pass, source, choices)?;
            predicted = self.router.read(pass, choices)?;
        }
        Ok(streamer.expect(self.unit, choices.size(), &predicted)?)
    }
}

impl Moe {
    pub fn work(&self) -> [usize; 4] {
        let (chosen, shared) = (self.router.chosen, self.shared.as_ref().map_or(0, |shared| shared.inner));
        [
            self.router.experts.max(self.width),
            self.width,
            shared.max(chosen * self.inner),
            shared.max(chosen * self.width),
        ]
    }

    /// `input` and `output` are `[T, D]`. The routing stays in the scratch's `choices` and `routing_weights`.
    pub fn forward(&self, pass: &mut Pass, mut supply: Option<Supply>, input: Tensor, output: Tensor) -> Result<()> {
        let (rows, chosen) = (pass.rows, self.router.chosen);
        let [narrow, sum, inner, results] = pass.work(self.work());
        let (choices, weights) =
            (pass.scratch.choices.view(rows, chosen), pass.scratch.routing_weights.view(rows, chosen));
        self.router.forward(pass, input, narrow, choices, weights)?;
        let requested = supply.as_mut().map(|supply| self.request(pass, supply, input, narrow)).transpose()?;

        // What needs no routed expert comes first, while reads and copies are under way.
        if let Some(shared) = &self.shared {
            shared.forward(pass, input, [inner, results], output)?;
        }
        let results = results.view(rows * chosen, self.width);
        let work = Work {
            input: requested.map_or_else(|| self.routed_input(pass, input, narrow), Ok)?,
            choices,
            renumbered: pass.scratch.choices.view(2 * rows, chosen).slice(rows..2 * rows),
            activation: self.activation,
            scratch: inner.view(rows * chosen, self.inner),
            output: results,
        };
        match supply {
            Some(supply) => supply.streamer.run(&work, pass.backend, supply.helper)?,
            None => pass.record(work.on(0, pass.weights.experts.expect("experts that do not stream are held")))?,
        }

        let is_all = self.latent.is_none() && self.shared.is_none();
        pass.record(Combine { results, weights, output: if is_all { output } else { sum } })?;
        match &self.latent {
            Some(latent) => {
                let input = latent.norm.map_or(Ok(sum), |norm| pass.norm(sum, norm, latent.epsilon, narrow))?;
                let epilogue = if self.shared.is_some() { Epilogue::Accumulate } else { Epilogue::Store };
                pass.record(Linear { input, weights: pass.weights[latent.up], epilogue, output })
            }
            None if is_all => Ok(()),
            None => pass.record(Add { input: sum, scale: 1.0, target: output }),
        }
    }

    /// What routed experts read, `[T, width]`.
    fn routed_input(&self, pass: &mut Pass, input: Tensor, room: Tensor) -> Result<Tensor> {
        self.latent.as_ref().map_or(Ok(input), |latent| pass.linear(input, latent.down, room))
    }

    /// Reads the choices, with a guess at the next layer's, and asks for those experts. Returns what they will read,
    /// which the CPU needs at once for its share.
    fn request(&self, pass: &mut Pass, supply: &mut Supply, input: Tensor, room: Tensor) -> Result<Tensor> {
        let (rows, chosen) = (pass.rows, self.router.chosen);
        let lookahead = supply.lookahead.take().filter(|_| supply.streamer.wants_prediction(rows * chosen));
        let both = pass.scratch.choices.view(if lookahead.is_some() { 2 * rows } else { rows }, chosen);
        if let Some((next, source)) = lookahead {
            next.guess(pass, source, both.slice(rows..2 * rows))?;
        }
        let input = self.routed_input(pass, input, room)?;
        supply.streamer.send_ahead(supply.unit, pass.backend)?;
        let ids = self.router.read(pass, both)?;
        let (choices, predicted) = ids.split_at(rows * chosen);
        let last_rows = supply
            .spans
            .iter()
            .filter(|span| span.is_last)
            .flat_map(|span| &choices[(span.rows.end - 1) * chosen..][..chosen]);
        let latest: Vec<u32> = last_rows.copied().collect();
        supply
            .streamer
            .request(&Wanted { unit: supply.unit, input, choices, latest: &latest, predicted }, pass.backend)?;
        Ok(input)
    }
}
