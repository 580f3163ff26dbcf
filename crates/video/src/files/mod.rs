//! What a run reads and keeps on disk, apart from media and weights.

pub(crate) mod cache;
pub mod folders;
pub mod released;
pub mod resume;
pub mod tensors;
