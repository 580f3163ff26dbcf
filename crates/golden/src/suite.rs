//! A tiny checkpoint with what diffusers computes from it.

use std::path::{Path, PathBuf};

use dipper_media::Picture;
use dipper_network::{Folder, Layout};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

/// A checkpoint and its expected values.
#[derive(Clone, Debug)]
pub struct Suite {
    /// The checkpoint, in the diffusers layout, with the original one in `FL2VA/` and `Ref2VA/` if it has that too.
    pub model: PathBuf,
    /// The folder of `cases.json`.
    pub golden: PathBuf,
    /// That file.
    pub cases: Value,
}

impl Suite {
    /// The project's own.
    pub fn fixture() -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/video");
        Self::new(root.join("tiny"), root.join("golden"))
    }

    /// The maintainers' reference data.
    pub fn shared() -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/minimax-h3/tiny");
        Self::new(root.clone(), root.join("golden"))
    }

    fn new(model: PathBuf, golden: PathBuf) -> Self {
        Self { cases: serde_json::from_slice(&crate::unpack(&golden.join("cases.json"))).unwrap(), model, golden }
    }

    /// The checkpoint in one layout, for tasks without references.
    pub fn folder(&self, layout: Layout) -> Folder {
        Folder::new(self.model.join(layout.pick("", "FL2VA")), layout)
    }

    /// A stage's entry in `cases.json`.
    pub fn stage(&self, name: &str) -> &Value {
        self.cases["stages"].as_array().unwrap().iter().find(|stage| stage["name"] == name).expect(name)
    }

    /// The end-to-end cases.
    pub fn end_to_end(&self) -> &[Value] {
        self.cases["end_to_end"].as_array().unwrap()
    }

    /// The file that a value of `cases.json` names.
    pub fn path(&self, file: &Value) -> PathBuf {
        self.golden.join(file.as_str().unwrap())
    }

    /// The same, read as JSON.
    pub fn json(&self, file: &Value) -> Value {
        serde_json::from_slice(&crate::unpack(&self.path(file))).unwrap()
    }

    /// The same, read as tensors.
    pub fn tensors(&self, file: &Value) -> Tensors {
        Tensors::read(&self.path(file))
    }

    /// The frames of an entry with an `image`, or with a `frame_strip` and a `frame_count`.
    pub fn frames(&self, entry: &Value) -> Vec<Picture> {
        let strip = Picture::read(&self.path(entry.get("frame_strip").unwrap_or(&entry["image"]))).unwrap();
        let count = entry["frame_count"].as_u64().unwrap_or(1) as usize;
        let height = strip.height / count;
        (0..count).map(|frame| strip.crop(0, frame * height, strip.width, height)).collect()
    }
}

/// A safetensors file.
pub struct Tensors(Vec<u8>);

impl Tensors {
    /// Reads one.
    pub fn read(path: &Path) -> Self {
        Self(crate::unpack(path))
    }

    fn parsed(&self) -> SafeTensors<'_> {
        SafeTensors::deserialize(&self.0).unwrap()
    }

    /// The tensors' names.
    pub fn names(&self) -> Vec<String> {
        self.parsed().names().into_iter().map(str::to_owned).collect()
    }

    /// A tensor's shape.
    pub fn shape(&self, name: &str) -> Vec<usize> {
        self.parsed().tensor(name).expect(name).shape().to_vec()
    }

    /// A tensor's values, of whatever type.
    pub fn values(&self, name: &str) -> Vec<f32> {
        let tensor = self.parsed().tensor(name).expect(name);
        let bytes = tensor.data();
        match tensor.dtype() {
            Dtype::F32 => bytes.as_chunks().0.iter().map(|value| f32::from_le_bytes(*value)).collect(),
            Dtype::F64 => bytes.as_chunks().0.iter().map(|value| f64::from_le_bytes(*value) as f32).collect(),
            Dtype::I32 => bytes.as_chunks().0.iter().map(|value| i32::from_le_bytes(*value) as f32).collect(),
            Dtype::I64 => bytes.as_chunks().0.iter().map(|value| i64::from_le_bytes(*value) as f32).collect(),
            Dtype::U8 => bytes.iter().map(|value| f32::from(*value)).collect(),
            other => panic!("{name} is {other:?}"),
        }
    }

    /// A tensor's values as ids.
    pub fn ids(&self, name: &str) -> Vec<u32> {
        self.values(name).into_iter().map(|value| value as u32).collect()
    }
}

/// `‖actual − expected‖ / ‖expected‖`.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let error: f64 = actual.iter().zip(expected).map(|(actual, expected)| f64::from(actual - expected).powi(2)).sum();
    (error / expected.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>()).sqrt()
}

/// Fails unless the [`relative_error`] is within `limit`. It prints the error, for `--nocapture`.
#[track_caller]
pub fn assert_close(name: &str, actual: &[f32], expected: &[f32], limit: f64) {
    assert_eq!(actual.len(), expected.len(), "{name}");
    let error = relative_error(actual, expected);
    println!("{name}: {error:.1e}");
    assert!(error <= limit, "{name} is off by {error:e}, and the limit is {limit:e}");
}
