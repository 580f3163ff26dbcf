//! Rotary positions (Su et al., arXiv:2104.09864).

/// Which of the turned channels form a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rotation {
    /// Each of the first half, with its like in the second.
    Halves,
    /// Neighbours.
    Interleaved,
}

/// The angles by which positions turn a head's channels.
#[derive(Debug)]
pub(crate) struct Rotary {
    /// One for each pair of channels. They and the angles are rounded to `f32`, as they were in training.
    pub frequencies: Vec<f32>,
    /// The factor of the cosines and sines.
    pub gain: f32,
}

impl Rotary {
    /// The number of channels that are turned.
    pub fn head_width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// A position's cosines, then its sines.
    pub fn angles(&self, position: usize) -> impl Iterator<Item = f32> {
        let angles = self.frequencies.iter().map(move |frequency| f64::from(position as f32 * frequency));
        angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32 * self.gain)
    }
}
