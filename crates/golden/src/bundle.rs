//! Tensors in memory, which a test converts and writes as one file.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use dipper_ops::math::{from_bf16, to_bf16};
use half::f16;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::Suite;

/// A tensor as a file has it.
#[derive(Clone, Debug)]
pub struct Stored {
    /// Its type.
    pub dtype: Dtype,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its values, encoded.
    pub bytes: Vec<u8>,
}

impl Stored {
    /// Rounds values to F32, BF16 or F16.
    pub fn new(dtype: Dtype, shape: &[usize], values: &[f32]) -> Self {
        let bytes = match dtype {
            Dtype::F32 => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
            Dtype::BF16 => values.iter().flat_map(|value| to_bf16(*value).to_le_bytes()).collect(),
            Dtype::F16 => values.iter().flat_map(|value| f16::from_f32(*value).to_le_bytes()).collect(),
            other => panic!("{other} is no wide float"),
        };
        Self { dtype, shape: shape.to_vec(), bytes }
    }

    /// The values of one of those types.
    pub fn values(&self) -> Vec<f32> {
        let halves = self.bytes.as_chunks().0.iter().copied();
        match self.dtype {
            Dtype::F32 => self.bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            Dtype::BF16 => halves.map(|bytes| from_bf16(u16::from_le_bytes(bytes))).collect(),
            Dtype::F16 => halves.map(|bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
            other => panic!("{other} is no wide float"),
        }
    }

    /// Cuts the bytes into `[outer][inner]` equal pieces, and lays them out as `[inner][outer]`.
    pub fn swap_axes(&mut self, outer: usize, inner: usize) {
        let pieces: Vec<_> = self.bytes.chunks(self.bytes.len() / (outer * inner)).collect();
        self.bytes = (0..pieces.len()).flat_map(|at| pieces[at % outer * inner + at / outer]).copied().collect();
    }
}

/// The contents of a safetensors file.
#[derive(Clone, Debug, Default)]
pub struct Bundle {
    /// By name.
    pub tensors: BTreeMap<String, Stored>,
    /// The header's notes.
    pub metadata: HashMap<String, String>,
}

impl Bundle {
    /// Reads a file, or all the shards in a folder.
    pub fn read(path: &Path) -> Self {
        let shards = |folder: std::fs::ReadDir| folder.map(|entry| entry.unwrap().path()).collect();
        let paths: Vec<_> = path.read_dir().map_or_else(|_| vec![path.to_owned()], shards);
        let mut bundle = Self::default();
        for path in paths.iter().filter(|path| path.extension().is_some_and(|end| end == "safetensors")) {
            let bytes = std::fs::read(path).unwrap();
            bundle
                .metadata
                .extend(SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap_or_default());
            for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
                let stored = Stored { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() };
                bundle.tensors.insert(name, stored);
            }
        }
        bundle
    }

    /// A checkpoint of the project's tiny model, by its folder.
    pub fn fixture(folder: &str) -> Self {
        Self::read(&Suite::fixture().model.join(folder))
    }

    /// One of the files in `fixtures/adapters`.
    pub fn adapter_path(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../fixtures/adapters/{name}.safetensors"))
    }

    /// The same tensors under other names, without those that get none.
    pub fn renamed(self, rename: impl Fn(&str) -> Option<String>) -> Self {
        let tensors = self.tensors.into_iter().filter_map(|(name, tensor)| Some((rename(&name)?, tensor)));
        Self { tensors: tensors.collect(), ..self }
    }

    /// The same with some more metadata.
    pub fn noting(mut self, notes: &[[&str; 2]]) -> Self {
        self.metadata.extend(notes.iter().map(|[key, value]| (key.to_string(), value.to_string())));
        self
    }

    /// Writes the file, and returns its path.
    pub fn write(&self, path: PathBuf) -> PathBuf {
        let views = self.tensors.iter().map(|(name, Stored { dtype, shape, bytes })| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        let metadata = Some(self.metadata.clone()).filter(|metadata| !metadata.is_empty());
        std::fs::write(&path, safetensors::serialize(views, metadata).unwrap()).unwrap();
        path
    }
}
