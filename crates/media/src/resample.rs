//! Resampling as torchaudio does by default: a sinc under a Hann window.

use std::f64::consts::FRAC_PI_2;

use crate::Sound;
use crate::resize::sinc;

/// Zero crossings on each side of the kernel's centre.
const CROSSINGS: f64 = 6.0;
/// The cutoff, as a share of half the lower rate.
const ROLLOFF: f64 = 0.99;

impl Sound {
    /// The sound at another rate; neither rate may be zero. Silence is taken to lie beyond both ends.
    pub fn resample(&self, rate: u32) -> Sound {
        if rate == self.rate {
            return self.clone();
        }
        let (old, new) = (f64::from(self.rate), f64::from(rate));
        let crossings_per_sample = ROLLOFF * old.min(new) / old;
        let reach = CROSSINGS / crossings_per_sample;
        let [left, right] = &self.channels;
        // torchaudio passes the length through an F32 before it rounds up, which can cost the last sample.
        let length = ((left.len() as f64 * new / old) as f32).ceil() as usize;
        let sample = |output: usize| {
            let centre = output as f64 * old / new;
            let inputs = left.iter().zip(right).enumerate();
            let mut sums = (0.0, 0.0);
            for (input, (&left, &right)) in
                inputs.take((centre + reach) as usize + 1).skip((centre - reach).ceil() as usize)
            {
                let distance = (input as f64 - centre) * crossings_per_sample;
                let weight = sinc(distance) * (distance / CROSSINGS * FRAC_PI_2).cos().powi(2) * crossings_per_sample;
                sums = (sums.0 + weight * f64::from(left), sums.1 + weight * f64::from(right));
            }
            (sums.0 as f32, sums.1 as f32)
        };
        let (left, right) = (0..length).map(sample).unzip();
        Sound { rate, channels: [left, right] }
    }
}
