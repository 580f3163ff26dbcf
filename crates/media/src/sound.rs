//! Sound in memory.

/// Stereo sound, with full scale at ±1.
#[derive(Clone, Debug, PartialEq)]
pub struct Sound {
    /// Samples per second.
    pub rate: u32,
    /// Left and right, of one length. Mono is duplicated.
    pub channels: [Vec<f32>; 2],
}
