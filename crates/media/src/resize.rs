//! Resizing that agrees with Pillow to the byte: a horizontal pass, then a vertical one, both in fixed point.

use std::borrow::Cow;
use std::f64::consts::PI;

use crate::Picture;

/// Bits after a weight's binary point. Eight more hold a pixel, and two the sign and the overshoot.
const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

/// The kernel that weighs a pixel's neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// Lanczos with three lobes.
    Lanczos,
    /// Keys' cubic with `a = -0.5`, which Pillow calls bicubic.
    Cubic,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Lanczos => 3.0,
            Self::Cubic => 2.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let x = distance.abs();
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
            Self::Cubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Cubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
        }
    }

    /// The window of each output, along an axis that goes from `inputs` pixels to `outputs`.
    fn windows(self, inputs: usize, outputs: usize) -> impl Iterator<Item = Window> {
        let scale = inputs as f64 / outputs as f64;
        let stretch = scale.max(1.0);
        let reach = self.radius() * stretch;
        (0..outputs).map(move |output| {
            let centre = (output as f64 + 0.5) * scale;
            let first = (centre - reach + 0.5) as usize;
            let end = inputs.min((centre + reach + 0.5) as usize);
            let weights: Vec<f64> =
                (first..end).map(|input| self.weight((input as f64 - centre + 0.5) * stretch.recip())).collect();
            let total: f64 = weights.iter().sum();
            let to_fixed = |weight: &f64| (weight / total * f64::from(1 << FRACTION_BITS)).round() as i32;
            Window { first, weights: weights.iter().map(to_fixed).collect() }
        })
    }
}

/// `sin(πx) / πx`.
pub(crate) fn sinc(x: f64) -> f64 {
    if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) }
}

/// The run of inputs that make one output.
struct Window {
    first: usize,
    weights: Vec<i32>,
}

fn to_byte(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}

impl Picture {
    /// The picture stretched to a new size. An axis that already has its size is left alone.
    pub fn resize(&self, width: usize, height: usize, filter: Filter) -> Picture {
        if self.pixels.is_empty() || width == 0 || height == 0 {
            return Picture { width, height, pixels: vec![0; height * width * 3] };
        }
        let wide = if width == self.width { Cow::Borrowed(self) } else { Cow::Owned(self.with_width(width, filter)) };
        if height == self.height { wide.into_owned() } else { wide.with_height(height, filter) }
    }

    fn with_width(&self, width: usize, filter: Filter) -> Picture {
        let windows: Vec<Window> = filter.windows(self.width, width).collect();
        let mut pixels = Vec::with_capacity(self.height * width * 3);
        for row in self.pixels.as_chunks::<3>().0.chunks(self.width) {
            for window in &windows {
                let mut sums = [HALF; 3];
                for (pixel, weight) in row[window.first..].iter().zip(&window.weights) {
                    sums = std::array::from_fn(|channel| sums[channel] + i32::from(pixel[channel]) * weight);
                }
                pixels.extend(sums.map(to_byte));
            }
        }
        Picture { width, height: self.height, pixels }
    }

    fn with_height(&self, height: usize, filter: Filter) -> Picture {
        let mut pixels = Vec::with_capacity(height * self.width * 3);
        let mut sums = vec![0; self.width * 3];
        for window in filter.windows(self.height, height) {
            sums.fill(HALF);
            for (row, weight) in self.pixels.chunks(self.width * 3).skip(window.first).zip(window.weights) {
                for (sum, &value) in sums.iter_mut().zip(row) {
                    *sum += i32::from(value) * weight;
                }
            }
            pixels.extend(sums.iter().copied().map(to_byte));
        }
        Picture { width: self.width, height, pixels }
    }
}
