//! Block-scaled FP8, in which any family may be published (DeepSeek-V3, arXiv:2412.19437).
//!
//! A matrix is `weight` in E4M3, to be multiplied by the entry of `weight_scale_inv` for its block.

use std::collections::HashSet;

use dipper_checkpoint::{Config, Dtype, Result};
use dipper_ops::ScaleBlock;
use dipper_stream::Unit;

const KEY: &str = "quantization_config";
const BLOCK_KEY: &str = "weight_block_size";
/// The names that transformers and vLLM give the list of modules that stay in BF16.
const LIST_KEYS: [&str; 2] = ["modules_to_not_convert", "ignored_layers"];

/// Whether a `quantization_config` names this method.
pub(super) fn is_fp8(quantisation: &Config) -> Result<bool> {
    Ok(quantisation.optional::<String>("quant_method")?.is_some_and(|method| method.eq_ignore_ascii_case("fp8")))
}

/// Marks the matrices that `quantization_config` converts. That serves a plan without weights; with them, each
/// tensor's own type decides.
pub(super) fn apply(config: &Config, units: &mut [Unit]) -> Result<()> {
    let text = (!config.has(KEY) && config.has("text_config")).then(|| config.section("text_config")).transpose()?;
    let config = text.as_ref().unwrap_or(config);
    // Kimi's reader has taken its experts' MXFP4 from the same key.
    if !config.has(KEY) || units.iter().flat_map(|unit| &unit.experts).any(|[gate, ..]| gate.mxfp4) {
        return Ok(());
    }
    let quantisation = config.section(KEY)?;
    if !is_fp8(&quantisation)? {
        return Err(quantisation.refuse("quant_method", "use the model's BF16 or block-scaled fp8 checkpoint"));
    }
    quantisation.require("fmt", "e4m3")?;
    quantisation.require("activation_scheme", "dynamic")?;
    let (block, listed) = (block(&quantisation)?, unconverted(&quantisation)?);
    let units = units.iter_mut().filter(|unit| !unit.is_lookup);
    for stack in units.flat_map(|unit| unit.stacks.iter_mut().chain(unit.experts.iter_mut().flatten())) {
        if stack.shape.len() == 2 && stack.derivation.is_none() {
            stack.fp8_block = Some(block);
            if !is_listed(&stack.name.replace("{e}", "0"), &listed) {
                stack.dtype = Dtype::F8_E4M3;
            }
        }
    }
    Ok(())
}

fn block(quantisation: &Config) -> Result<ScaleBlock> {
    // As in transformers, no key means the usual block, and null one scale for the whole tensor.
    if quantisation.json().get(BLOCK_KEY).is_none() {
        return Ok(ScaleBlock::USUAL);
    }
    let block =
        quantisation.optional(BLOCK_KEY)?.and_then(|[rows, columns]: [usize; 2]| ScaleBlock::new(rows, columns));
    block.ok_or_else(|| quantisation.refuse(BLOCK_KEY, "Dipper reads fp8 in blocks with two sides from 1 to 65535"))
}

fn unconverted(quantisation: &Config) -> Result<HashSet<String>> {
    let mut modules = HashSet::from(["lm_head", "embed_tokens"].map(String::from));
    for key in LIST_KEYS {
        modules.extend(quantisation.optional::<Vec<String>>(key)?.unwrap_or_default());
    }
    Ok(modules)
}

/// Whether the list has a module, one that it lies in, or the last parts of its name.
fn is_listed(name: &str, listed: &HashSet<String>) -> bool {
    let parts = name.match_indices('.').flat_map(|(dot, _)| [&name[..dot], &name[dot + 1..]]);
    parts.chain([name]).any(|part| listed.contains(part))
}
