//! What a transformer's single file says about itself, since it comes with no config.

use std::collections::HashSet;

use dipper_checkpoint::{Checkpoint, Config, Dtype};
use dipper_network::{Folder, Layout, QkvRows, SingleFile};
use dipper_ops::Format;
use dipper_stream::recipe::read_floats;
use serde_json::{Map, Value, json};

use super::{Sizes, TIME_TABLE, TimeInput, Transformer, attention_output_name};
use crate::{Result, Task};

/// The keys of a config that no shape gives away. The two layouts spell them alike.
const CONSTANTS: [&str; 5] = ["norm_eps", "qk_norm_eps", "final_norm_eps", "rope_theta", "patch_size"];
/// The key for the number of rotary frequencies, in each layout.
const FREQUENCIES: [&str; 2] = ["rope_freq_dim", "rope_inv_freq_len"];
const ROTARY_TABLE: &str = "rope.inv_freq";

/// Sizes come from the tensors. Constants come from the file's metadata, or else from the folder's config if it has
/// one, or else are those of the released model.
pub(super) fn sizes(folder: &Folder, task: Task, file: &SingleFile) -> Result<Sizes> {
    let (tensors, layout) = (file.checkpoint()?, file.layout);
    let shape = |name: &str| -> Result<[usize; 2]> {
        match tensors.tensor(name)?.shape[..] {
            [size] if size > 0 => Ok([size, 1]),
            [rows, columns] if rows > 0 && columns > 0 => Ok([rows, columns]),
            ref other => Err(tensors.refuse(format!("`{name}` is {other:?}, which fits no layer of H3")).into()),
        }
    };
    let weight = |diffusers: &str, original: &str| shape(&format!("{}.weight", layout.pick(diffusers, original)));
    // Up to the last block that has any tensor, so that one which is missing before it is an error.
    let count = |list: &str| {
        let index = |name: &str| name.strip_prefix(list)?.strip_prefix('.')?.split_once('.')?.0.parse::<u32>().ok();
        tensors.names().filter_map(index).max().map_or(0, |last| last as usize + 1)
    };

    let mut config = stated_constants(folder, task, &tensors)?;
    let [width, patch_width] = weight("proj_in", "video_patch_proj")?;
    let [head_width, _] = weight("transformer_blocks.0.attn.norm_q", "blocks.0.attn.q_norm")?;
    let patch = config.entry("patch_size").or_insert(json!([1, 2, 2]))[1].as_u64().unwrap_or(1).clamp(1, 16) as usize;
    let (time_width, time_input) = if tensors.contains(TIME_TABLE) {
        let [points, time_width] = shape(TIME_TABLE)?;
        if points < 2 {
            return Err(tensors.refuse(format!("`{TIME_TABLE}` needs a row for timestep 0 and one for 1")).into());
        }
        (time_width, TimeInput::Table { points })
    } else {
        let [inner, sinusoids] = weight("time_embedder.linear_1", "time_embedder.proj_in")?;
        (weight("time_embedder.linear_2", "time_embedder.proj_out")?[0], TimeInput::Network { sinusoids, inner })
    };
    let [sinusoids, inner] = match time_input {
        TimeInput::Network { sinusoids, inner } => [sinusoids, inner],
        TimeInput::Table { .. } => [2, 1],
    };
    let frequencies = match tensors.contains(ROTARY_TABLE) {
        true => shape(ROTARY_TABLE)?[0],
        false => config.get(FREQUENCIES[0]).and_then(Value::as_u64).map_or(head_width / 8, |count| count as usize),
    };
    let sizes = [
        ("hidden_size", width),
        ("attention_head_dim", head_width),
        (
            "num_attention_heads",
            weight("transformer_blocks.0.attn.to_out.0", "blocks.0.attn.out_proj")?[1] / head_width,
        ),
        ("ffn_dim", weight("transformer_blocks.0.ff.net.2", "blocks.0.mlp.fc2")?[1]),
        ("num_layers", count(layout.pick("transformer_blocks", "blocks"))),
        ("num_refiner_layers", count(layout.pick("token_refiner.refiner_blocks", "token_refiner.blocks"))),
        ("text_dim", weight("context_embedder", "condition_proj")?[1]),
        ("in_channels", patch_width / (patch * patch)),
        ("audio_in_channels", weight("audio_proj_in", "audio_patch_proj")?[1]),
        ("freq_dim", sinusoids),
        ("time_embed_hidden_dim", inner),
        ("time_embed_dim", time_width),
        (FREQUENCIES[0], frequencies),
    ];
    config.extend(sizes.map(|(key, size)| (key.to_owned(), json!(size))));
    let config = Config::parse(&Value::Object(config).to_string(), &file.path.display().to_string())?;
    let sizes = Sizes::read(&config, Layout::Diffusers)?;
    Ok(Sizes { time_input, rotary_base: rotary_base(&tensors, sizes.rotary_base)?, ..sizes })
}

fn stated_constants(folder: &Folder, task: Task, tensors: &Checkpoint) -> Result<Map<String, Value>> {
    let name = format!("{}/config.json", Transformer::location(folder.layout, task)[0]);
    let beside = folder.path.join(&name).exists().then(|| folder.config(&name)).transpose()?;
    let own = tensors.metadata().get("config").and_then(|text| text.parse::<Value>().ok()).unwrap_or_default();
    let mut constants = Map::new();
    for config in beside.iter().map(Config::json).chain([&own, &own["transformer"]]) {
        let keys = CONSTANTS.map(|key| (key, key)).into_iter().chain(FREQUENCIES.map(|key| (key, FREQUENCIES[0])));
        constants.extend(keys.filter_map(|(key, usual)| Some((usual.to_owned(), config.get(key)?.clone()))));
    }
    Ok(constants)
}

/// The `stated` base, unless the file's table of frequencies has another by more than its own rounding.
fn rotary_base(tensors: &Checkpoint, stated: f64) -> Result<f64> {
    // In 8 bits the last frequencies are rounded away.
    let table = tensors.tensor(ROTARY_TABLE).ok().filter(|table| table.dtype.bitsize() > 8);
    let table = table.map(|table| read_floats(tensors, &table)).transpose()?;
    let Some(table @ [_, .., last]) = table.as_deref() else { return Ok(stated) };
    let found = f64::from(*last).powf(-(table.len() as f64) / (table.len() - 1) as f64);
    if !found.is_normal() || found < 0.0 {
        return Err(tensors.refuse(format!("is damaged: `{ROTARY_TABLE}` ends in {last}; download it again")).into());
    }
    Ok(if (found / stated - 1.0).abs() < 0.02 { stated } else { found })
}

/// What a user should know about a transformer's file.
pub struct Survey {
    /// The 8-bit format that its blocks are in, if any.
    pub format: Option<Format>,
    /// Its encoding and its layout, in words.
    pub summary: String,
    /// The first of the tensors that no layer reads.
    pub unused: Option<String>,
}

impl Transformer {
    /// Describes the file that it was read from.
    pub fn survey(&self, file: &SingleFile) -> Result<Survey> {
        let tensors = file.checkpoint()?;
        let first =
            format!("{}.0.{}", file.layout.pick("transformer_blocks", "blocks"), attention_output_name(file.layout));
        let encoding = tensors.encoding(&first)?;
        let (format, mut summary) = match (encoding.codes.dtype, encoding.rotation) {
            (Dtype::I8, Some(_)) => (Some(Format::Int8Rows), "int8 ConvRot".to_owned()),
            (Dtype::I8, None) => (Some(Format::Int8Rows), "int8".into()),
            (Dtype::F8_E4M3, _) => (Some(Format::Fp8Rows), "fp8".into()),
            (dtype, _) => (None, dtype.to_string()),
        };
        summary += &format!(", {} blocks", self.sizes.blocks);
        if matches!(self.sizes.time_input, TimeInput::Table { .. }) {
            summary += ", pruned AdaLN";
        }
        if file.layout == Layout::Original {
            summary += &format!(", QKV rows taken as {}", file.qkv_rows.name());
        } else if file.qkv_rows == QkvRows::Interleaved {
            summary += ", Q, K and V apart, so --transformer-qkv is not used";
        }

        let demands = [&self.refiner.part, &self.modulator.part, &self.denoiser.part].map(|part| part.demands());
        let used: HashSet<_> = demands.into_iter().flatten().map(|demand| demand.name).collect();
        let is_unused = |name: &&str| {
            let owner = Checkpoint::described_weights(name);
            !used.contains(owner.as_deref().unwrap_or(name)) && ![ROTARY_TABLE, "scaled_fp8"].contains(name)
        };
        Ok(Survey { format, summary, unused: tensors.names().filter(is_unused).min().map(Into::into) })
    }
}
