//! Convolutions over time, height and width, as a gather and a matrix product.
//!
//! A signal is `[positions, channels]`, with the positions ordered `[time][height][width]`. A sound is a signal of one
//! frame and one line.

use super::{Definition, Operation, Projection};
use crate::{Store, Tensor};

/// How a kernel moves along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// The input's length.
    pub length: usize,
    /// The kernel's taps.
    pub taps: usize,
    /// The distance between outputs.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// The positions added before and after the input.
    pub padding: [usize; 2],
    /// Whether they mirror the input, without repeating its edge, or are zeros.
    pub reflect: bool,
}

impl Axis {
    /// An axis that the kernel does not look along.
    pub fn pointwise(length: usize) -> Self {
        Self { length, taps: 1, stride: 1, dilation: 1, padding: [0, 0], reflect: false }
    }

    /// The output's length.
    pub fn outputs(&self) -> usize {
        let padded = self.padding[0] + self.length + self.padding[1];
        (padded + self.stride).saturating_sub((self.taps - 1) * self.dilation + 1) / self.stride
    }

    /// The input that a tap meets, unless it meets a zero.
    #[inline(always)]
    pub fn source(&self, output: usize, tap: usize) -> Option<usize> {
        let (padded, last) = (output * self.stride + tap * self.dilation, self.length - 1);
        match padded.checked_sub(self.padding[0]) {
            Some(position) if position <= last => Some(position),
            _ if !self.reflect => None,
            Some(position) => Some(2 * last - position),
            None => Some(self.padding[0] - padded),
        }
    }

    fn is_valid(&self) -> bool {
        [self.length, self.taps, self.stride, self.dilation].iter().all(|value| *value > 0)
            && (!self.reflect || self.padding.iter().all(|padding| *padding < self.length))
    }
}

/// Gathers what a kernel sees at some of its output positions, ordered `[channel][time tap][height tap][width tap]` as
/// checkpoints order a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Unfold {
    /// `[input positions, channels]`
    pub input: Tensor,
    /// Time, height and width.
    pub axes: [Axis; 3],
    /// The output position of the first row.
    pub first: usize,
    /// `[T, channels · taps]`
    pub output: Tensor,
}

impl Unfold {
    /// The taps of the whole kernel.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.taps).product()
    }

    /// The input position that a tap meets at an output position, unless it meets a zero.
    #[inline(always)]
    pub fn source(&self, position: usize, tap: usize) -> Option<usize> {
        let [time, height, width] = &self.axes;
        let (line, line_tap) = (position / width.outputs(), tap / width.taps);
        let frame = time.source(line / height.outputs(), line_tap / height.taps)?;
        let line = height.source(line % height.outputs(), line_tap % height.taps)?;
        Some(
            (frame * height.length + line) * width.length
                + width.source(position % width.outputs(), tap % width.taps)?,
        )
    }
}

impl Definition for Unfold {
    fn fits(&self) -> bool {
        self.axes.iter().all(Axis::is_valid)
            && self.input.rows() == self.axes.iter().map(|axis| axis.length).product::<usize>()
            && self.output.width() == self.input.width() * self.taps()
            && self.first + self.output.rows() <= self.axes.iter().map(Axis::outputs).product()
    }

    fn reference(&self, store: &Store) {
        let (input, channels, taps) = (store.get::<f32>(self.input), self.input.width(), self.taps());
        for (row, output) in store.get_mut::<f32>(self.output).chunks_mut(channels * taps).enumerate() {
            for tap in 0..taps {
                let source = self.source(self.first + row, tap);
                for channel in 0..channels {
                    output[channel * taps + tap] = source.map_or(0.0, |position| input[position * channels + channel]);
                }
            }
        }
    }
}

/// A cross-correlation: at each output position, the projection of what [`Unfold`] gathers there.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    /// `[input positions, channels]`
    pub input: Tensor,
    /// Time, height and width.
    pub axes: [Axis; 3],
    /// `[output channels, channels · taps]`
    pub kernel: Projection,
    /// Room for at least one row of `channels · taps`, left undefined. The more rows, the fewer passes.
    pub scratch: Tensor,
    /// `[output positions, output channels]`
    pub output: Tensor,
}

impl Convolution {
    /// The unfused form.
    pub fn parts(&self) -> Vec<Operation> {
        let (Self { input, axes, kernel, scratch, output }, columns) = (*self, self.kernel.weights.columns);
        let chunk = |rows: std::ops::Range<usize>| {
            let gathered = scratch.view(rows.len(), columns);
            [
                Unfold { input, axes, first: rows.start, output: gathered }.into(),
                kernel.apply(gathered, output.slice(rows)),
            ]
        };
        super::chunks(output.rows(), scratch.size() / columns).flat_map(chunk).collect()
    }
}

impl Definition for Convolution {
    fn fits(&self) -> bool {
        self.axes.iter().all(Axis::is_valid)
            && self.output.rows() == self.axes.iter().map(Axis::outputs).product::<usize>()
            && self.scratch.size() >= self.kernel.weights.columns
            && self.parts().iter().all(|part| part.definition().fits())
    }

    fn reference(&self, store: &Store) {
        self.parts().iter().for_each(|part| part.reference(store));
    }

    fn weight_bytes(&self) -> usize {
        self.kernel.weights.matrix_bytes()
    }
}
