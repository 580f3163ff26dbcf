//! Pictures, sound and video, from files and to files.

mod error;
mod footage;
mod picture;
mod resize;
mod sound;

pub use error::{Error, Result};
pub use footage::Footage;
pub use picture::Picture;
pub use resize::Filter;
pub use sound::Sound;
