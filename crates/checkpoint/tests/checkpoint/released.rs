//! Kimi K3's released layout, as sparse files.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Write as _;
use std::time::Instant;

use dipper_checkpoint::{Checkpoint, Config};
use serde::Deserialize;

use crate::framed;

#[derive(Deserialize)]
struct Pattern {
    pattern: String,
    dtype: String,
    shape: Vec<usize>,
    count: usize,
    bytes_each: u64,
    layers: Option<String>,
}

/// Each shard's tensors, by shard number.
fn expand<'a>(manifest: &Config, patterns: &'a [Pattern]) -> BTreeMap<usize, Vec<(String, &'a Pattern)>> {
    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for pattern in patterns {
        let layers = match pattern.layers.as_deref() {
            Some("all") => (0..93).collect(),
            Some(kind) => manifest.section("layers").unwrap().get(kind).unwrap(),
            None if pattern.pattern.starts_with("language_model") => vec![93],
            None if pattern.pattern.starts_with("mm_projector") => vec![94],
            None => vec![95],
        };
        for &layer in &layers {
            let name = pattern.pattern.replace("{l}", &layer.to_string()).replace("{b}", "{e}");
            let names = (0..pattern.count / layers.len()).map(|each| (name.replace("{e}", &each.to_string()), pattern));
            shards.entry(layer + 1).or_default().extend(names);
        }
    }
    shards
}

#[test]
#[ignore = "needs ../shared"]
fn opens_the_released_layout() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/kimi-k3/released/tensor-manifest.json");
    let manifest = Config::read(path).unwrap();
    let patterns: Vec<Pattern> = manifest.get("tensors").unwrap();
    let folder = tempfile::tempdir().unwrap();
    let mut index = String::new();
    for (number, mut tensors) in expand(&manifest, &patterns) {
        let group = |pattern: &Pattern| ["F32", "BF16", "U8"].iter().position(|&dtype| dtype == pattern.dtype);
        tensors.sort_by_cached_key(|(name, pattern)| (group(pattern), name.clone()));
        let file_name = format!("model-{number:05}-of-000096.safetensors");
        let (mut entries, mut end) = (Vec::new(), 0);
        for (name, Pattern { dtype, shape, bytes_each, .. }) in tensors {
            let fields = format!(r#""dtype":"{dtype}","shape":{shape:?},"data_offsets":[{end},{}]"#, end + bytes_each);
            entries.push(format!(r#""{name}":{{{}}}"#, fields.replace(' ', "")));
            write!(index, ",\n    \"{name}\": \"{file_name}\"").unwrap();
            end += bytes_each;
        }
        let mut header = format!("{{{}}}", entries.join(","));
        header += &" ".repeat(header.len().next_multiple_of(8) - header.len());
        let start = framed(header);
        let mut file = File::create(folder.path().join(file_name)).unwrap();
        file.write_all(&start).unwrap();
        file.set_len(start.len() as u64 + end).unwrap();
    }
    let index = format!("{{\"weight_map\": {{{}}}}}", &index[1..]);
    fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();

    let started = Instant::now();
    let checkpoint = Checkpoint::open(&folder).unwrap();
    println!("opened in {:.2?}", started.elapsed());

    assert_eq!((checkpoint.shard_paths().len(), checkpoint.names().len()), (96, 497_220));
    let extents = checkpoint.names().map(|name| checkpoint.tensor(name).unwrap().extent);
    assert_eq!(extents.map(|extent| extent.length).sum::<u64>(), 1_560_860_324_864);
    let expert = checkpoint.tensor("language_model.model.layers.12.block_sparse_moe.experts.0.w1.weight_packed");
    assert_eq!(expert.unwrap().extent.offset, 1_268_568_368);
}
