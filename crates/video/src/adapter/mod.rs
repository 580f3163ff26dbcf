//! LoRA (Hu and others, 2021): an adapter adds `scale · alpha / rank · up · down` to some of the transformer's matrices.
//!
//! This module matches an adapter's keys with the model's tensors, whichever layout each has. The sums are made as the
//! weights are loaded, by [`dipper_stream::recipe`].

mod keys;
mod places;
mod settings;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use dipper_checkpoint::{Checkpoint, Dtype, Extent, TensorInfo};
use dipper_network::{Component, Layout, QkvRows};
use dipper_stream::recipe::{Change, Run, Update, read_floats};
use xxhash_rust::xxh3::Xxh3;

pub use settings::Sampling;

use crate::transformer::{Sizes, TimeInput};
use crate::{Error, Model, Result};
use keys::{DEFAULT_INFIX, REFERENCE_PREFIX, Role, UNDERSCORE_PREFIX};
use places::{Place, places};
use settings::{ALPHA_RULE, StatedAlpha, is_alpha};

/// An adapter as the user asks for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// Its safetensors file.
    pub path: PathBuf,
    /// What its updates are multiplied by, besides `alpha / rank`.
    pub scale: f64,
    /// An alpha in place of the file's.
    pub alpha: Option<f64>,
    /// The order of its fused QKV rows, in place of the one that its keys suggest.
    pub qkv_rows: Option<QkvRows>,
}

impl Choice {
    /// The adapter as its maker meant it.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), scale: 1.0, alpha: None, qkv_rows: None }
    }
}

/// An adapter that has been added to a model.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// Its file's name.
    pub name: String,
    /// How it was read, and how strong it is, for the user.
    pub summary: String,
    /// What else the user should know.
    pub notes: Vec<String>,
    /// The schedule that it asks for.
    pub sampling: Sampling,
}

impl Model {
    /// Adds an adapter to the transformer. Each of its keys must belong to a layer, and have that layer's shape.
    pub fn adapt(&mut self, choice: &Choice) -> Result<Adapter> {
        let (file, sizes) = (Arc::new(Checkpoint::open_file(&choice.path)?), self.transformer.sizes);
        let layers = read_layers(&file, &sizes, self.takes_references)?;
        let (layout, usual_rows) = recognise(&file, &layers, &sizes);
        let qkv_rows = choice.qkv_rows.unwrap_or(usual_rows);
        // Layers with tensors for their alpha need no other, and neither does a flag.
        let needs_alpha = |layer: &Layer| layer.has(Role::Down) && !layer.has(Role::Alpha);
        let stated = match StatedAlpha::read(&file, &choice.path, self.takes_references) {
            Err(_) if choice.alpha.is_some() || !layers.iter().any(needs_alpha) => StatedAlpha::default(),
            stated => stated?,
        };
        let mut matcher = Matcher {
            file: &file,
            choice,
            stated,
            sources: LAYOUTS.map(|layout| places(&sizes, layout, qkv_rows)),
            targets: places(&sizes, self.folder.layout_of(Component::Transformer), self.folder.qkv_rows()),
            is_pruned: is_pruned(&sizes),
            updates: Vec::new(),
            strengths: Vec::new(),
        };
        layers.iter().try_for_each(|layer| matcher.add(layer))?;

        let name = choice.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let is_fused = layers.iter().any(|layer| matcher.place(layer).is_fused_qkv());
        let rows = if is_fused { format!(" with {} QKV rows", qkv_rows.name()) } else { String::new() };
        let summary = format!("{layout} layout{rows}, {} layers, {}", layers.len(), matcher.describe_strength());
        let mut notes = Vec::new();
        if choice.qkv_rows.is_some() && !is_fused {
            notes.push("it has no fused QKV rows, so --lora-qkv is not used".into());
        }
        if choice.alpha.is_some() && matcher.strengths.is_empty() {
            notes.push("it has only whole differences, so --lora-alpha is not used".into());
        }
        let sampling = Sampling::read(&file, &mut notes);
        if file.metadata().contains_key("base_schedule") {
            notes.push("it names noise levels of its own, and Dipper's even ones may suit it less".into());
        }
        let (label, updates) = (format!("{name}:{}", choice.scale), matcher.updates);
        Arc::make_mut(&mut self.folder.updates).add(label, hash_contents(&file)?, updates);
        Ok(Adapter { name, summary, notes, sampling })
    }
}

const LAYOUTS: [Layout; 2] = [Layout::Diffusers, Layout::Original];

fn is_pruned(sizes: &Sizes) -> bool {
    matches!(sizes.time_input, TimeInput::Table { .. })
}

/// The tensors that an adapter has for one of the model's.
struct Layer {
    /// Which of [`LAYOUTS`] names it, and which of the [`places`] lie in it.
    layout: usize,
    places: Vec<usize>,
    tensors: BTreeMap<Role, (String, TensorInfo)>,
}

impl Layer {
    fn has(&self, role: Role) -> bool {
        self.tensors.contains_key(&role)
    }

    fn first_key(&self) -> &str {
        &self.tensors.values().next().expect("a layer has the tensor that named it").0
    }
}

fn read_layers(file: &Checkpoint, sizes: &Sizes, takes_references: bool) -> Result<Vec<Layer>> {
    let mut known: HashMap<String, (usize, Vec<usize>)> = HashMap::new();
    for (layout, places) in LAYOUTS.map(|layout| places(sizes, layout, QkvRows::Stacked)).iter().enumerate() {
        for (index, place) in places.iter().enumerate() {
            let (owner, indexes) = known.entry(keys::flatten(&place.name)).or_insert((layout, Vec::new()));
            indexes.extend((*owner == layout).then_some(index));
        }
    }
    // Diffusers can keep an adapter for each transformer in one file.
    let (for_references, others): (Vec<_>, Vec<_>) = file.names().partition(|key| key.starts_with(REFERENCE_PREFIX));
    let mut own = if takes_references && !for_references.is_empty() { for_references } else { others };
    own.sort_unstable();
    if own.is_empty() {
        let problem = match file.names().len() {
            0 => "holds no tensors; download it again",
            _ => "adapts only the Ref2VA transformer; give references, or take the adapter for FL2VA",
        };
        return Err(file.refuse(problem).into());
    }

    let (mut layers, mut unmatched) = (BTreeMap::new(), Vec::new());
    for &key in &own {
        let Some((role, (name, (layout, places)))) =
            keys::parse(key).and_then(|(name, role)| Some((role, known.get_key_value(&name)?)))
        else {
            unmatched.push(key);
            continue;
        };
        let new = || Layer { layout: *layout, places: places.clone(), tensors: BTreeMap::new() };
        let tensors = &mut layers.entry(name).or_insert_with(new).tensors;
        if let Some((other, _)) = tensors.insert(role, (key.to_owned(), file.tensor(key)?)) {
            return Err(file.refuse(format!("`{other}` and `{key}` mean the same; keep one of the two")).into());
        }
    }
    if let Some(key) = unmatched.first() {
        let has = |word: &str| unmatched.iter().any(|key| key.contains(word));
        let remedy = if file.metadata().contains_key("pdd_num_steps") {
            "a PDD adapter carries output heads that Dipper cannot run; take another turbo adapter"
        } else if has("dora_") || has("lora_magnitude") || has("lokr_") || has("hada_") {
            "Dipper merges LoRA, and not DoRA, LoKr or LoHa; take a plain LoRA"
        } else if has("time_embedder") && is_pruned(sizes) {
            "a pruned transformer has no time embedder; take the full one, or an adapter made for pruned ones"
        } else if has("norm1.weight") {
            "this looks like a whole model, for --transformer"
        } else {
            "check that it is a LoRA for H3's transformer, in the native, diffusers, DiffSynth or underscore layout"
        };
        let (count, all) = (unmatched.len(), own.len());
        return Err(file
            .refuse(format!("`{key}` matches no layer, and {count} of its {all} keys do not; {remedy}"))
            .into());
    }
    // A layer under the names of both layouts would be changed twice.
    let mut owners = HashMap::new();
    for layer in layers.values() {
        let key = layer.first_key();
        if let Some(other) = layer.places.iter().find_map(|place| owners.insert(place, key)) {
            return Err(file.refuse(format!("`{other}` and `{key}` adapt the same layer; keep one of the two")).into());
        }
    }
    Ok(layers.into_values().collect())
}

/// The name of an adapter's layout, and the order of QKV rows that goes with it.
fn recognise(file: &Checkpoint, layers: &[Layer], sizes: &Sizes) -> (&'static str, QkvRows) {
    if file.names().any(|key| key.starts_with(UNDERSCORE_PREFIX)) {
        ("underscore", QkvRows::Stacked)
    } else if layers.iter().all(|layer| LAYOUTS[layer.layout] == Layout::Diffusers) {
        ("diffusers", QkvRows::Stacked)
    } else if file.names().any(|key| key.contains(DEFAULT_INFIX)) {
        // DiffSynth keeps the rows of the checkpoint that it trains on. Pruned ones are ComfyUI's.
        let was_pruned = is_pruned(sizes) && file.names().any(|key| key.contains("adaln_proj"));
        ("DiffSynth", if was_pruned { QkvRows::Stacked } else { QkvRows::Interleaved })
    } else {
        ("native", QkvRows::Stacked)
    }
}

/// How strong one layer's factors are.
struct Strength {
    rank: usize,
    alpha: f64,
    origin: &'static str,
    multiplier: f64,
}

/// Turns an adapter's layers into updates.
struct Matcher<'a> {
    file: &'a Arc<Checkpoint>,
    choice: &'a Choice,
    stated: StatedAlpha,
    /// The places in each of [`LAYOUTS`] as the adapter has them, and as the model has them.
    sources: [Vec<Place>; 2],
    targets: Vec<Place>,
    is_pruned: bool,
    updates: Vec<(String, Update)>,
    strengths: Vec<Strength>,
}

impl Matcher<'_> {
    fn place(&self, layer: &Layer) -> &Place {
        &self.sources[layer.layout][layer.places[0]]
    }

    fn refuse(&self, problem: String) -> Error {
        self.file.refuse(problem).into()
    }

    fn add(&mut self, layer: &Layer) -> Result<()> {
        let (shape, has_bias) = (self.place(layer).shape.clone(), self.place(layer).has_bias);
        let tensor = |role| layer.tensors.get(&role);
        match (tensor(Role::Down), tensor(Role::Up), &shape[..]) {
            (Some(down), Some(up), &[rows, columns]) => {
                let rank = down.1.shape.first().map_or(1, |rank| *rank.max(&1));
                let (down, up) = (self.check(layer, down, &[rank, columns])?, self.check(layer, up, &[rows, rank])?);
                let strength = self.strength(layer, &up)?;
                self.push(layer, "weight", &Change::LowRank { up, down }, strength.multiplier);
                self.strengths.push(strength);
            }
            (None, None, _) if !layer.has(Role::Alpha) => {}
            (.., [_, _]) => {
                let key = layer.first_key();
                return Err(self.refuse(format!("`{key}` lacks one of its two factors; download the file again")));
            }
            _ => return Err(self.refuse(format!("`{}` is a norm, which has no factors", self.place(layer).name))),
        }
        if let Some(difference) = tensor(Role::Difference) {
            self.push(layer, "weight", &Change::Whole(self.check(layer, difference, &shape)?), self.choice.scale);
        }
        if let Some(difference @ (key, _)) = tensor(Role::BiasDifference) {
            if !has_bias {
                return Err(self.refuse(format!("`{key}` matches no layer, since that one has no bias")));
            }
            self.push(layer, "bias", &Change::Whole(self.check(layer, difference, &shape[..1])?), self.choice.scale);
        }
        Ok(())
    }

    fn check(&self, layer: &Layer, (key, tensor): &(String, TensorInfo), shape: &[usize]) -> Result<TensorInfo> {
        let TensorInfo { dtype, shape: found, .. } = tensor;
        if !matches!(dtype, Dtype::F64 | Dtype::F32 | Dtype::BF16 | Dtype::F16) {
            return Err(self.refuse(format!("`{key}` is {dtype}; take the adapter in BF16, F16 or F32")));
        }
        if found == shape {
            return Ok(tensor.clone());
        }
        let has_other_input = self.place(layer).is_adaln() && found.len() == 2 && found[..1] == shape[..1];
        let remedy = match (has_other_input, self.is_pruned) {
            (true, true) => {
                "it adapts the full AdaLN, and this transformer's is pruned; take the full transformer, or a copy of \
                 the adapter that was converted for pruned ones"
            }
            (true, false) => "it adapts a pruned AdaLN; take the pruned transformer that it was made for",
            (false, _) => "it was made for another model",
        };
        Err(self.refuse(format!("`{key}` is {found:?}, and this transformer needs {shape:?}: {remedy}")))
    }

    fn strength(&self, layer: &Layer, up: &TensorInfo) -> Result<Strength> {
        let mut rank = up.shape[1];
        let (alpha, origin) = if let Some(alpha) = self.choice.alpha {
            rank /= if self.place(layer).is_fused_qkv() && self.is_three_in_one(up)? { 3 } else { 1 };
            (alpha, "--lora-alpha")
        } else if let Some((key, tensor)) = layer.tensors.get(&Role::Alpha) {
            let is_number = tensor.shape.iter().all(|size| *size == 1) && tensor.dtype.bitsize() >= 16;
            let alpha = is_number.then(|| read_floats(self.file, tensor).ok()).flatten().map(|values| values[0]);
            let refuse = || self.refuse(format!("`{key}` is no {ALPHA_RULE}; give --lora-alpha"));
            (alpha.map(f64::from).filter(is_alpha).ok_or_else(refuse)?, "its tensors")
        } else if let Some(alpha) = self.stated.of(&self.place(layer).name) {
            (alpha, self.stated.origin)
        } else {
            (rank as f64, "the rank, since the file states none")
        };
        let divisor = if self.stated.is_rank_stabilised { (rank as f64).sqrt() } else { rank as f64 };
        Ok(Strength { rank, alpha, origin, multiplier: self.choice.scale * alpha / divisor })
    }

    /// Whether fused factors are Q's, K's and V's side by side, and so have three times the rank that was trained.
    fn is_three_in_one(&self, up: &TensorInfo) -> Result<bool> {
        let rank = up.shape[1];
        let length = (rank * up.dtype.bitsize() / 8) as u64;
        let row =
            |offset| TensorInfo { shape: vec![rank], extent: Extent { offset, length, ..up.extent }, ..up.clone() };
        let ends = [up.extent.offset, up.extent.offset + up.extent.length - length];
        let [first, last] = ends.map(|offset| read_floats(self.file, &row(offset)));
        let is_empty = |values: &[f32]| values.iter().all(|value| *value == 0.0);
        Ok(rank.is_multiple_of(3) && is_empty(&first?[rank / 3..]) && is_empty(&last?[..2 * rank / 3]))
    }

    /// Adds a change to the `weight` or `bias` of each of the model's tensors that the layer's rows lie in.
    fn push(&mut self, layer: &Layer, suffix: &str, change: &Change, scale: f64) {
        let mut by_tensor: BTreeMap<&str, Vec<Run>> = BTreeMap::new();
        for (source, target) in layer.places.iter().map(|at| (&self.sources[layer.layout][*at], &self.targets[*at])) {
            let runs =
                source.starts.iter().zip(&target.starts).map(|(&from, &to)| Run { from, to, rows: source.run_rows });
            by_tensor.entry(&target.name).or_default().extend(runs);
        }
        self.updates.extend(by_tensor.into_iter().map(|(name, runs)| {
            let update = Update { file: self.file.clone(), change: change.clone(), scale: scale as f32, runs };
            (format!("{name}.{suffix}"), update)
        }));
    }

    fn describe_strength(&self) -> String {
        let range = |value: fn(&Strength) -> f64| {
            let values = self.strengths.iter().map(|strength| value(strength) as f32);
            match (values.clone().fold(f32::MAX, f32::min), values.fold(f32::MIN, f32::max)) {
                (least, most) if least == most => least.to_string(),
                (least, most) => format!("{least} to {most}"),
            }
        };
        let origins: BTreeSet<_> = self.strengths.iter().map(|strength| strength.origin).collect();
        let (origins, scale) = (Vec::from_iter(origins).join(" and "), self.choice.scale);
        if origins.is_empty() {
            return format!("scale {scale}");
        }
        let (rank, alpha) = (range(|strength| strength.rank as f64), range(|strength| strength.alpha));
        let multiplier = range(|strength| strength.multiplier);
        format!("rank {rank}, alpha {alpha} (from {origins}), scale {scale}: multiplied by {multiplier}")
    }
}

/// Checkpoints of one training run differ in nothing but their values, so all of those are read. Those of a run that
/// diverged are refused here, and not in the first step, where the model would get the blame.
fn hash_contents(file: &Checkpoint) -> Result<u128> {
    const PIECE: u64 = 1 << 20;
    let (mut hasher, mut buffer) = (Xxh3::new(), vec![0; PIECE as usize]);
    for name in file.names() {
        let TensorInfo { dtype, extent, .. } = file.tensor(name)?;
        // A flag can replace an alpha.
        let is_alpha = matches!(keys::parse(name), Some((_, Role::Alpha)));
        hasher.update(name.as_bytes());
        for start in (0..extent.length).step_by(PIECE as usize) {
            let length = PIECE.min(extent.length - start);
            let piece = &mut buffer[..length as usize];
            file.read_into(Extent { offset: extent.offset + start, length, ..extent }, piece)?;
            if !is_alpha && !is_finite(dtype, piece) {
                let problem = format!(
                    "`{name}` holds a number that is not finite; download it again, or take an earlier checkpoint of its training"
                );
                return Err(file.refuse(problem).into());
            }
            hasher.update(piece);
        }
    }
    Ok(hasher.digest128())
}

/// Whether no float has every bit of its exponent set. The exponent lies in the last two bytes.
fn is_finite(dtype: Dtype, bytes: &[u8]) -> bool {
    let exponent = match dtype {
        Dtype::F16 => 0x7c00,
        Dtype::BF16 | Dtype::F32 => 0x7f80,
        Dtype::F64 => 0x7ff0,
        _ => return true,
    };
    let (halves, step) = (bytes.as_chunks().0.iter(), dtype.bitsize() / 16);
    halves.skip(step - 1).step_by(step).all(|half| u16::from_le_bytes(*half) & exponent != exponent)
}
