//! Writes checkpoints of random weights, so that a benchmark reads from a real drive.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use dipper_checkpoint::Dtype;
use dipper_media::Replacement;
use dipper_network::Part;
use dipper_ops::math::to_bf16;
use dipper_ops::random_values;
use dipper_stream::Demand;
use dipper_video::Model;
use serde_json::{Map, Value, json};

use crate::console::note;

/// A tensor is this many random values over and over. It is a prime, so that no two rows are alike.
const PERIOD: usize = 1_000_003;
/// Marks a folder as a benchmark's, so that no real model is ever written over.
const MARKER: &str = "random-weights.txt";

/// Makes a model read `parts` from files in `folder`, first writing those that are missing or lack a tensor.
pub fn attach(model: &mut Model, parts: &[Part], folder: &Path) -> Result<()> {
    let is_ours = folder.join(MARKER).exists()
        || folder.read_dir().is_ok_and(|mut files| files.next().is_none())
        || !folder.exists();
    ensure!(is_ours, "--weights {} holds other files; name an empty or a new folder", folder.display());
    let mark = std::fs::create_dir_all(folder)
        .and_then(|()| std::fs::write(folder.join(MARKER), "Random weights from `dipper bench`.\n"));
    mark.with_context(|| format!("cannot write to {}", folder.display()))?;
    (model.folder.path, model.folder.random) = (folder.to_owned(), false);
    for part in parts {
        if model.folder.library(part).is_err() {
            let demands = parts.iter().filter(|other| other.folder == part.folder).flat_map(Part::demands);
            let path = folder.join(part.folder).join(format!("{}.safetensors", part.stem));
            note(format_args!("writing {}", path.display()));
            write(&path, &demands.map(|demand| (demand.name.clone(), demand)).collect())
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    Ok(())
}

fn write(path: &Path, tensors: &BTreeMap<String, Demand>) -> Result<()> {
    let bytes = |demand: &Demand| demand.shape.iter().product::<usize>() * demand.dtype.bitsize() / 8;
    let (mut header, mut end) = (Map::new(), 0);
    for (name, demand) in tensors {
        header.insert(
            name.clone(),
            json!({ "dtype": demand.dtype, "shape": demand.shape, "data_offsets": [end, end + bytes(demand)] }),
        );
        end += bytes(demand);
    }
    let mut header = Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    path.parent().map(std::fs::create_dir_all).transpose()?;
    let mut file = Replacement::create(path)?;
    let mut out = BufWriter::new(file.file());
    out.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
    for (seed, demand) in tensors.values().enumerate() {
        let (period, total) = (period(demand, seed as u64), bytes(demand));
        (0..total)
            .step_by(period.len())
            .try_for_each(|done| out.write_all(&period[..period.len().min(total - done)]))?;
    }
    out.into_inner().map_err(|failure| failure.into_error())?;
    Ok(file.finish()?)
}

/// Values at which activations neither vanish nor overflow.
fn period(demand: &Demand, seed: u64) -> Vec<u8> {
    let (centre, spread) = match demand.shape[..] {
        [_] if demand.name.ends_with(".weight") => (1.0, 0.1),
        [] | [_] => (0.0, 0.02),
        [_, ref inputs @ ..] => (0.0, (inputs.iter().product::<usize>() as f32).sqrt().recip()),
    };
    let values =
        random_values(PERIOD.min(demand.shape.iter().product()), spread, seed).into_iter().map(|value| centre + value);
    match demand.dtype {
        Dtype::BF16 => values.flat_map(|value| to_bf16(value).to_le_bytes()).collect(),
        _ => values.flat_map(f32::to_le_bytes).collect(),
    }
}
