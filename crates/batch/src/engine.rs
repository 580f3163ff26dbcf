//! What the scheduler needs of whoever loaded the model.

use std::path::PathBuf;
use std::sync::Arc;

use dipper_stream::{Reporter, Silent};
use dipper_text::Model;

/// The owner of a model.
pub trait Engine {
    /// The model. It is not asked for after [`Recovery::Lost`].
    fn model(&mut self) -> &mut Model;

    /// Answers an error, perhaps by loading the model on another device with a context of at least `tokens`.
    fn recover(&mut self, error: dipper_text::Error, tokens: usize) -> Recovery;
}

/// What became of a model after an error.
#[derive(Debug)]
pub enum Recovery {
    /// It is as it was. The jobs that met the error fail with this message.
    Unchanged(String),
    /// Another has taken its place, and all sequences are gone.
    Replaced,
    /// There is none any more. All jobs fail with this message.
    Lost(String),
}

impl Engine for Model {
    fn model(&mut self) -> &mut Model {
        self
    }

    fn recover(&mut self, error: dipper_text::Error, _tokens: usize) -> Recovery {
        Recovery::Unchanged(error.to_string())
    }
}

/// The settings that the model's plan does not hold.
#[derive(Clone)]
pub struct Options {
    /// The most jobs beyond those that the slots hold.
    pub queue: usize,
    /// Where snapshots outlive the process, if they are to.
    pub disk: Option<DiskOptions>,
    /// Who hears of trouble that fails no job.
    pub reporter: Arc<dyn Reporter>,
}

impl Default for Options {
    fn default() -> Self {
        Self { queue: 64, disk: None, reporter: Arc::new(Silent) }
    }
}

/// Where snapshots are written.
#[derive(Clone, Debug)]
pub struct DiskOptions {
    /// It is made if need be.
    pub folder: PathBuf,
    /// The most that the files take together, those of other models included.
    pub most_bytes: u64,
    /// The model's `config.json`, which decides a snapshot's values as the weights do.
    pub config: Vec<u8>,
}
