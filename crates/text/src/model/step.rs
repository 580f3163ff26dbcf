//! One step: takes some rows through every unit, each on the device that the plan names.

use std::ops::Range;
use std::sync::Arc;

use dipper_ops::operations::{Duplicate, Embed, Epilogue, Linear};
use dipper_stream::plan::Home;
use dipper_stream::{Held, Residence, Side};
use smallvec::SmallVec;

use super::decoder::Turn;
use super::scratch::LOGIT_ROWS;
use super::sequence::transfer;
use super::{Input, LogitSink, Model, Scratch};
use crate::parts::{Pass, Span, State};
use crate::{Architecture, Error, Probe, Result};

/// What a step is for.
pub(super) struct Task<'a> {
    /// Whether it is part of a long prompt, which a GPU runs even where the weights live on the host.
    pub bulk: bool,
    /// Whether each input's last logits are wanted.
    pub last_logits: bool,
    /// Who wants every row's logits.
    pub each_logits: Option<LogitSink<'a>>,
    pub probe: Option<&'a mut dyn Probe>,
    /// For a prompt: the tokens times layers done before this step, and in all.
    pub progress: Option<[usize; 2]>,
}

impl Task<'_> {
    fn wants_logits(&self) -> bool {
        self.last_logits || self.each_logits.is_some()
    }
}

/// Each input's rows in the step, and their positions in its sequence.
fn placed<'a>(inputs: &'a [Input]) -> impl Iterator<Item = (Range<usize>, Range<usize>)> + 'a {
    inputs.iter().scan(0, |next_row, input| {
        let (row, position, count) = (*next_row, input.sequence.length, input.ids.len());
        *next_row += count;
        Some((row..row + count, position..position + count))
    })
}

impl Model {
    pub(super) fn step(&mut self, inputs: &mut [Input], mut task: Task) -> Result<()> {
        let rows: usize = inputs.iter().map(|input| input.ids.len()).sum();
        if rows == 0 || rows > self.residence.plan().chunk {
            return Err(Error::Backend(dipper_ops::Error::Arguments(format!(
                "the plan has no room for a step of {rows} rows"
            ))));
        }
        let architecture = self.architecture.clone();
        let mut side = self.embed(&architecture, inputs, rows, task.bulk)?;
        self.start_reading(&architecture, side, rows, task.bulk)?;
        for layer in 0..architecture.layers.len() {
            side = self.cross(side, layer, inputs, rows, task.bulk)?;
            self.layer(&architecture, layer, side, inputs, rows, &mut task)?;
            if let Some([done, total]) = task.progress {
                self.reporter.progress("reading the prompt", (done + (layer + 1) * rows) as u64, total as u64);
            }
        }
        if task.wants_logits() {
            side = self.cross(side, architecture.layers.len(), inputs, rows, task.bulk)?;
            self.head(&architecture, side, inputs, rows, &mut task)?;
        }
        if task.bulk && self.residence.plan().expert_slots.is_some() {
            // Experts that were sent in vain must give their buffers back, since decoding may never call the GPU.
            self.devices.on(side).finish_copies()?;
        }
        inputs.iter_mut().for_each(|input| input.sequence.length += input.ids.len());
        Ok(self.residence.check_files()?)
    }

    /// Readies a device for this step: its buffers, and the rows' angles.
    fn prepare(&mut self, side: Side, inputs: &[Input], rows: usize) -> Result<&Scratch> {
        let (backend, slot) = (self.devices.on(side), &mut self.scratch[side as usize]);
        if let Some(small) = slot.take_if(|scratch| scratch.capacity < rows) {
            small.free(backend);
            backend.finish()?;
        }
        let scratch = match slot {
            Some(scratch) => scratch,
            None => slot.insert(Scratch::new(&self.scratch_shape, rows, backend)?),
        };
        if let Some(rotary) = &self.architecture.rotary {
            let positions = placed(inputs).flat_map(|(_, positions)| positions);
            self.words.clear();
            self.words.extend(positions.flat_map(|position| rotary.angles(position)).map(f32::to_bits));
            backend.write_words(scratch.angles.view(rows, rotary.head_width()), &self.words)?;
        }
        Ok(scratch)
    }

    /// Starts the running sum, and returns where it is.
    fn embed(&mut self, architecture: &Architecture, inputs: &[Input], rows: usize, bulk: bool) -> Result<Side> {
        let (embedding, plan) = (&architecture.embedding, self.residence.plan());
        let is_on_disk = architecture.units[embedding.unit].is_lookup && plan.homes[embedding.unit] == Home::Disk;
        let side = plan.side(if is_on_disk { 0 } else { embedding.unit }, bulk);
        let scratch = self.prepare(side, inputs, rows)?;
        let (ids, output) = (scratch.ids.view(rows, 1), scratch.running.view(rows, architecture.hidden));
        let backend = self.devices.on(side);
        self.words.clear();
        self.words.extend(inputs.iter().flat_map(|input| input.ids));
        let weights = if is_on_disk {
            let table = self.residence.enter_rows(embedding.unit, &self.words, backend)?;
            self.words.iter_mut().zip(0..).for_each(|(id, row)| *id = row);
            table
        } else {
            self.residence.enter(embedding.unit, side, backend)?
        };
        backend.write_words(ids, &self.words)?;
        backend.record(Embed { ids, table: weights[embedding.table], scale: embedding.scale, output })?;
        Residence::leave(weights, backend);
        Ok(side)
    }

    /// Where experts stream: the first layer with a router from `layer` on, and its weights, if they live on `side`.
    fn router_from(&self, architecture: &Architecture, layer: usize, side: Side) -> Option<(usize, Arc<Held>)> {
        self.residence.plan().expert_slots?;
        let layer = (layer..architecture.layers.len())
            .find(|layer| architecture.layers[*layer].feed_forward.router().is_some())?;
        Some((layer, self.residence.resident(layer, side)?))
    }

    /// Sets the disk to work on the first layer's experts, going by the embeddings alone.
    fn start_reading(&mut self, architecture: &Architecture, side: Side, rows: usize, bulk: bool) -> Result<()> {
        let first = self.router_from(architecture, 0, side);
        let first = first.as_ref().and_then(|(layer, weights)| architecture.lookahead(*layer, weights));
        let Some(streamer) = self.residence.streamer() else { return Ok(()) };
        streamer.start_step(bulk);
        let Some(first) = first else { return Ok(streamer.expect(0, rows * self.scratch_shape.chosen, &[])?) };
        let scratch = self.scratch[side as usize].as_ref().expect("the sums are on a prepared device");
        let pass = &mut Pass { backend: self.devices.on(side), weights: first.weights, scratch, rows };
        first.prefetch(pass, scratch.running.view(rows, architecture.hidden), streamer)
    }

    /// Brings the sums from the device of `from` to the one that runs `unit`, and returns that.
    fn cross(&mut self, from: Side, unit: usize, inputs: &[Input], rows: usize, bulk: bool) -> Result<Side> {
        let to = self.residence.plan().side(unit, bulk);
        if to != from {
            let (hidden, saved) = (self.architecture.hidden, self.architecture.saved_after(unit));
            let sums =
                |scratch: &Scratch| [scratch.running.view(rows, hidden), scratch.saved.view(saved * rows, hidden)];
            let targets = sums(self.prepare(to, inputs, rows)?);
            let sources = sums(self.scratch[from as usize].as_ref().expect("the sums are on a prepared device"));
            for (source, target) in sources.into_iter().zip(targets) {
                transfer(source, target, from, &mut self.devices)?;
            }
        }
        Ok(to)
    }

    /// Runs a layer. Weights and state that live elsewhere visit its device for that long.
    fn layer(
        &mut self,
        architecture: &Architecture,
        index: usize,
        side: Side,
        inputs: &[Input],
        rows: usize,
        task: &mut Task,
    ) -> Result<()> {
        let weights = self.residence.enter(index, side, self.devices.on(side))?;
        let own_states = || inputs.iter().map(|input| &input.sequence.layers[index]).zip(placed(inputs));
        let mut visitors: Vec<State> = Vec::new();
        if side != self.residence.plan().side(index, false) {
            for (state, (_, positions)) in own_states() {
                visitors.push(state.visit_gpu(&architecture.units[index].state, &positions, &mut self.devices)?);
            }
        }
        if task.bulk && side == Side::Gpu && (index + 1 < architecture.layers.len() || task.wants_logits()) {
            self.residence.send_ahead(index + 1, self.devices.on(side))?;
        }
        let span =
            |(input, (state, (rows, positions)))| Span { rows, positions, state: visitors.get(input).unwrap_or(state) };
        let spans: SmallVec<[Span; 4]> = own_states().enumerate().map(span).collect();

        let next = self.router_from(architecture, index + 1, side);
        let scratch = self.scratch[side as usize].as_ref().expect("the sums are on a prepared device");
        let (backend, helper) = self.devices.with_helper(side);
        let pass = Pass { backend, weights: &weights, scratch, rows };
        let streamer = self.residence.streamer().map(|streamer| (streamer, helper));
        let probe = task.probe.as_mut().map(|probe| &mut **probe as _);
        Turn { architecture, index, pass, probe }.layer(
            &spans,
            streamer,
            next.as_ref().and_then(|(layer, weights)| architecture.lookahead(*layer, weights)),
        )?;
        drop(spans);

        for (visitor, (state, (_, positions))) in visitors.into_iter().zip(own_states()) {
            visitor.copy_to(state, positions, Side::Gpu, &mut self.devices)?;
            visitor.free(self.devices.on(Side::Gpu));
        }
        Residence::leave(weights, self.devices.on(side));
        Ok(())
    }

    fn head(
        &mut self,
        architecture: &Architecture,
        side: Side,
        inputs: &[Input],
        rows: usize,
        task: &mut Task,
    ) -> Result<()> {
        let (index, head, vocabulary) = (architecture.layers.len(), &architecture.head, architecture.vocabulary);
        let backend = self.devices.on(side);
        let weights = self.residence.enter(index, side, backend)?;
        let scratch = self.scratch[side as usize].as_ref().expect("the sums are on a prepared device");
        let mut turn =
            Turn { architecture, index, pass: Pass { backend, weights: &weights, scratch, rows }, probe: None };
        let mut hidden = turn.inlet(&head.inlet, architecture.saved_after(index))?.1;
        if task.each_logits.is_none() && rows > inputs.len() {
            let last_rows = scratch.result.view(inputs.len(), architecture.hidden);
            for (input, (rows, _)) in placed(inputs).enumerate() {
                backend.record(Duplicate {
                    input: hidden.slice(rows.end - 1..rows.end),
                    output: last_rows.slice(input..input + 1),
                })?;
            }
            hidden = last_rows;
        }

        let epilogue = if head.scale == 1.0 { Epilogue::Store } else { Epilogue::Scale(head.scale) };
        self.logits.clear();
        for first in (0..hidden.rows()).step_by(LOGIT_ROWS) {
            let input = hidden.slice(first..hidden.rows().min(first + LOGIT_ROWS));
            let output = scratch.logits.view(input.rows(), vocabulary);
            backend.record(Linear { input, weights: weights[head.matrix], epilogue, output })?;
            let start = self.logits.len();
            self.logits.resize(start + output.size(), 0.0);
            backend.read(output, &mut self.logits[start..])?;
            if let Some(sink) = &mut task.each_logits {
                self.logits[start..].chunks(vocabulary).for_each(sink);
                self.logits.drain(..self.logits.len() - vocabulary);
            }
        }
        Residence::leave(weights, backend);
        Ok(())
    }
}
