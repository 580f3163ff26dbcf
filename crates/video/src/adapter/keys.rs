//! Takes the keys of an adapter apart. Trainers differ in what they put before and after a layer's name.

/// What may stand before a layer's name, any number of times.
const PREFIXES: [&str; 10] = [
    "model.",
    "diffusion_model.",
    "base_model.",
    "transformer.",
    REFERENCE_PREFIX,
    "pipe.",
    "dit.",
    UNDERSCORE_PREFIX,
    "lora_transformer_",
    "lora_dit_",
];
/// Diffusers' mark on the keys for the Ref2VA transformer.
pub(super) const REFERENCE_PREFIX: &str = "transformer_ref.";
pub(super) const UNDERSCORE_PREFIX: &str = "lora_unet_";
/// PEFT's name for an adapter, which DiffSynth leaves in its keys.
pub(super) const DEFAULT_INFIX: &str = ".default";

/// What a tensor is to its layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Down,
    Up,
    Alpha,
    /// ComfyUI's whole differences, of the weights and of the bias.
    Difference,
    BiasDifference,
}

const SUFFIXES: [(&str, Role); 9] = [
    (".lora_A", Role::Down),
    (".lora_down", Role::Down),
    (".lora.down", Role::Down),
    (".lora_B", Role::Up),
    (".lora_up", Role::Up),
    (".lora.up", Role::Up),
    (".alpha", Role::Alpha),
    (".diff", Role::Difference),
    (".diff_b", Role::BiasDifference),
];

/// A key's layer, in the spelling of [`flatten`], and its role there.
pub(super) fn parse(key: &str) -> Option<(String, Role)> {
    let key = key.strip_suffix(".weight").unwrap_or(key);
    let key = key.strip_suffix(DEFAULT_INFIX).unwrap_or(key);
    let (mut layer, role) = SUFFIXES.iter().find_map(|(suffix, role)| Some((key.strip_suffix(suffix)?, *role)))?;
    while let Some(rest) = PREFIXES.iter().find_map(|prefix| layer.strip_prefix(prefix)) {
        layer = rest;
    }
    Some((flatten(layer), role))
}

/// A layer's name with underscores for its dots, which every layout can be brought to.
pub(super) fn flatten(layer: &str) -> String {
    layer.replace('.', "_")
}
