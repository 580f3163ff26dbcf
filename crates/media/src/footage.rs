//! Reference videos.

use crate::{Picture, Sound};

/// A video in memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Footage {
    /// Pictures of one size, evenly spaced in time.
    pub frames: Vec<Picture>,
    /// The soundtrack, if there is one.
    pub sound: Option<Sound>,
}
