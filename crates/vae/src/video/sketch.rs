//! A picture of a latent that needs no weights.

use dipper_media::{Filter, Picture};

use super::VideoLatent;

/// The latent frames shown, in rows of two.
const MOST_FRAMES: usize = 4;
/// The pixels along a cell's edge.
const ENLARGEMENT: usize = 8;
/// The levels of a byte that a standard deviation spans.
const CONTRAST: f64 = 56.0;
const ITERATIONS: usize = 64;

/// Shows up to four latent frames, from the first to the last, in false colour: the first principal component of the
/// channels is the brightness, and the next two are the hue. Shapes and motion are those of the video, colours are not.
pub fn sketch(latent: &VideoLatent) -> Picture {
    let [_, frames, height, width] = latent.shape;
    let (shown, plane) = (frames.min(MOST_FRAMES), height * width);
    if latent.values.is_empty() {
        return Picture { width: 1, height: 1, pixels: vec![0; 3] };
    }
    let centred = |channel: &[f32]| {
        let frame = |index: usize| &channel[index * (frames - 1) / (shown - 1).max(1) * plane..][..plane];
        let values: Vec<f64> = (0..shown).flat_map(frame).map(|value| f64::from(*value)).collect();
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        values.into_iter().map(|value| value - mean).collect()
    };
    let mut channels: Vec<Vec<f64>> = latent.values.chunks(frames * plane).map(centred).collect();
    let [brightness, red, blue] = [(); 3].map(|()| take_component(&mut channels));

    let (columns, rows) = (shown.min(2), shown.div_ceil(2));
    let mut pixels = vec![[0; 3]; rows * columns * plane];
    for cell in 0..shown * plane {
        let (frame, y, x) = (cell / plane, cell / width % height, cell % width);
        let hue = [red[cell], -(red[cell] + blue[cell]) / 2.0, blue[cell]];
        pixels[((frame / columns * height + y) * columns + frame % columns) * width + x] =
            hue.map(|hue| (128.0 + CONTRAST * (brightness[cell] + hue / 2.0)).round() as u8);
    }
    let sheet = Picture { width: columns * width, height: rows * height, pixels: pixels.into_flattened() };
    sheet.resize(sheet.width * ENLARGEMENT, sheet.height * ENLARGEMENT, Filter::Cubic)
}

/// Takes the strongest principal component out of `channels` `[channels][cells]`, and returns it with a variance of 1.
///
/// Power iteration keeps to the side of its first guess, so alike latents get the same sign.
fn take_component(channels: &mut [Vec<f64>]) -> Vec<f64> {
    let covariance: Vec<Vec<f64>> =
        channels.iter().map(|one| channels.iter().map(|other| dot(one, other)).collect()).collect();
    let mut direction: Vec<f64> = (1..=channels.len()).map(|channel| 1.0 / channel as f64).collect();
    for _ in 0..ITERATIONS {
        direction = with_length(covariance.iter().map(|row| dot(row, &direction)).collect(), 1.0);
    }
    let cells = channels[0].len();
    let score = |cell: usize| channels.iter().zip(&direction).map(|(channel, weight)| channel[cell] * weight).sum();
    let scores: Vec<f64> = (0..cells).map(score).collect();
    for (channel, weight) in channels.iter_mut().zip(&direction) {
        channel.iter_mut().zip(&scores).for_each(|(value, score)| *value -= weight * score);
    }
    with_length(scores, (cells as f64).sqrt())
}

fn dot(one: &[f64], other: &[f64]) -> f64 {
    one.iter().zip(other).map(|(one, other)| one * other).sum()
}

/// Scales a vector. One of nothing but rounding errors stays small.
fn with_length(vector: Vec<f64>, length: f64) -> Vec<f64> {
    let factor = length / dot(&vector, &vector).sqrt().max(1e-3);
    vector.into_iter().map(|value| value * factor).collect()
}
