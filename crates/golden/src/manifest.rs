//! The released model's configs and lists of tensors, from the maintainers' reference data.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

/// A path among the released files.
pub fn released(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/minimax-h3/released").join(path)
}

/// The bytes of a file, uncompressed if its name ends in `.gz`.
pub fn unpack(path: &Path) -> Vec<u8> {
    let stored = std::fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    if path.extension().is_none_or(|extension| extension != "gz") {
        return stored;
    }
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(&stored[..]).read_to_end(&mut bytes).unwrap();
    bytes
}

/// The type and shape of every tensor in a manifest, such as `dit.original.json`.
pub fn manifest(file: &str) -> BTreeMap<String, (String, Vec<usize>)> {
    let manifest: Value = serde_json::from_slice(&unpack(&released("manifest").join(file))).unwrap();
    let mut tensors = BTreeMap::new();
    for entry in manifest["tensors"].as_array().unwrap() {
        let kind =
            (entry["dtype"].as_str().unwrap().to_owned(), serde_json::from_value(entry["shape"].clone()).unwrap());
        let [first, end]: [usize; 2] = serde_json::from_value(entry["i"].clone()).unwrap_or([0, 1]);
        let name = |index: usize| entry["name"].as_str().unwrap().replace("{i}", &index.to_string());
        tensors.extend((first..end).map(|index| (name(index), kind.clone())));
    }
    assert_eq!(tensors.len(), manifest["tensor_count"]);
    tensors
}
