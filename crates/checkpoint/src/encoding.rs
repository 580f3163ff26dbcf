//! How a layer's weights are encoded in a file that ComfyUI would load.
//!
//! Beside `LAYER.weight` lie `LAYER.weight_scale` (once `scale_weight`), which multiplies it, and `LAYER.comfy_quant`,
//! the bytes of a JSON object that names the format. The metadata `_quantization_metadata` may hold those objects instead.

use serde_json::Value;

use crate::{Checkpoint, Dtype, Result, TensorInfo};

const SCALES: [&str; 2] = ["weight_scale", "scale_weight"];
const DESCRIPTION: &str = "comfy_quant";
/// What else an 8-bit layer may have. Fixed scales of its input are of no use, since ours are found row by row.
const COMPANIONS: [&str; 5] = ["weight", "bias", "input_scale", "scale_input", DESCRIPTION];
/// Real descriptions take under 100 bytes.
const LONGEST_DESCRIPTION: u64 = 1 << 16;
const USUAL_GROUP: u64 = 256;
const REMEDY: &str = "Dipper reads BF16, scaled fp8 and int8 ConvRot, so download one of those variants";

/// A layer's matrix: `codes ⊙ scales`, which is the layer's own once it has been rotated.
#[derive(Clone, Debug)]
pub struct Encoding {
    /// Floats of 8 to 32 bits, or I8.
    pub codes: TensorInfo,
    /// One float for the tensor, or one for each row.
    pub scales: Option<TensorInfo>,
    /// The columns that ConvRot's matrix mixes: a power of 4 that divides a row.
    pub rotation: Option<usize>,
}

impl Checkpoint {
    /// How `LAYER.weight` is encoded. It fails on a format that Dipper does not read.
    pub fn encoding(&self, layer: &str) -> Result<Encoding> {
        let codes = self.tensor(&format!("{layer}.weight"))?;
        let refuse = |problem: String| self.refuse(format!("`{layer}` {problem}; {REMEDY}"));
        let description = self.description(layer)?;
        match (description["format"].as_str(), codes.dtype) {
            (Some("int8_tensorwise"), Dtype::I8) | (None, Dtype::F32 | Dtype::BF16 | Dtype::F16) => {}
            (None | Some("float8_e4m3fn"), Dtype::F8_E4M3) | (None | Some("float8_e5m2"), Dtype::F8_E5M2) => {}
            (None, Dtype::I8) => return Err(refuse("is I8, and the file does not say whether it is rotated".into())),
            (None, dtype) => return Err(refuse(format!("is {dtype}"))),
            (Some(format), dtype) => return Err(refuse(format!("is {} in {dtype}", format.to_uppercase()))),
        }
        let rotation = rotation(&description, &codes).map_err(refuse)?;
        let scales = SCALES.iter().find_map(|name| self.tensor(&format!("{layer}.{name}")).ok());
        let rows = codes.shape.first().copied().unwrap_or(1);
        match &scales {
            None if codes.dtype == Dtype::I8 => Err(refuse("is I8, and has no `weight_scale`".into())),
            Some(TensorInfo { dtype, shape, .. })
                if !matches!(dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16)
                    || ![&[][..], &[1], &[1, 1], &[rows], &[rows, 1]].contains(&&shape[..]) =>
            {
                Err(refuse(format!("has the scales {dtype} {shape:?}, and not one for the tensor or for each row")))
            }
            _ => Ok(Encoding { codes, scales, rotation }),
        }
    }

    /// Fails unless every layer has an [`Encoding`] that leaves none of its tensors unexplained.
    pub fn check_encodings(&self) -> Result<()> {
        let signs = [(".weight_scale_2", "NVFP4"), (".pre_quant_scale", "AWQ"), (".absmax", "bitsandbytes' NF4")];
        for (sign, format) in signs {
            if let Some(name) = self.names().find(|name| name.ends_with(sign)) {
                return Err(self.refuse(format!("is quantised as {format}, since it has `{name}`; {REMEDY}")));
            }
        }
        for (layer, part) in self.names().filter_map(|name| name.rsplit_once('.')) {
            let Ok(weight) = self.tensor(&format!("{layer}.weight")) else { continue };
            if part == "weight" {
                self.encoding(layer)?;
            } else if weight.dtype.bitsize() <= 8 && !COMPANIONS.contains(&part) && !SCALES.contains(&part) {
                return Err(self.refuse(format!("`{layer}.{part}` belongs to an unknown quantisation; {REMEDY}")));
            }
        }
        Ok(())
    }

    /// The weights whose encoding a tensor of this name would describe, if any.
    pub fn described_weights(name: &str) -> Option<String> {
        let (layer, part) = name.rsplit_once('.')?;
        (part != "bias" && (COMPANIONS.contains(&part) || SCALES.contains(&part))).then(|| format!("{layer}.weight"))
    }

    /// The layer's JSON object, or null.
    fn description(&self, layer: &str) -> Result<Value> {
        if let Some(description) = self.listed_description(layer) {
            return Ok(description.clone());
        }
        let name = format!("{layer}.{DESCRIPTION}");
        let Ok(TensorInfo { extent, .. }) = self.tensor(&name) else { return Ok(Value::Null) };
        let damaged = || self.refuse(format!("is damaged: `{name}` names no format; download it again"));
        if extent.length > LONGEST_DESCRIPTION {
            return Err(damaged());
        }
        let mut bytes = vec![0; extent.length as usize];
        self.read_into(extent, &mut bytes)?;
        serde_json::from_slice(&bytes).ok().filter(|found: &Value| found["format"].is_string()).ok_or_else(damaged)
    }
}

fn rotation(description: &Value, codes: &TensorInfo) -> Result<Option<usize>, String> {
    let setting = |key: &str| description.get(key).or_else(|| description["params"].get(key));
    match setting("convrot") {
        None | Some(Value::Bool(false)) => return Ok(None),
        Some(Value::Bool(true)) if codes.dtype == Dtype::I8 => {}
        Some(Value::Bool(true)) => return Err(format!("is ConvRot in {}", codes.dtype)),
        Some(other) => return Err(format!("has `convrot` {other}")),
    }
    let group = setting("convrot_groupsize").map_or(Some(USUAL_GROUP), Value::as_u64).unwrap_or(0) as usize;
    let is_power_of_four = group >= 4 && group.is_power_of_two() && group.ilog2().is_multiple_of(2);
    match codes.shape[..] {
        [_, columns] if is_power_of_four && columns.is_multiple_of(group) => Ok(Some(group)),
        _ => Err(format!("is {:?}, which cannot be rotated in groups of {group}", codes.shape)),
    }
}
