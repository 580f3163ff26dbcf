//! Finds the folder that serves a task, on disk or on the hub.

use std::path::Path;

use dipper_checkpoint::hub::{self, Selection};
use dipper_checkpoint::{Checkpoint, Config};
use dipper_network::{Folder, Layout};

use super::released::{self, HUB_NAME};
use crate::model::shift_files;
use crate::transformer::Transformer;
use crate::{Error, Result, Task};

const LAYOUTS: [Layout; 2] = [Layout::Diffusers, Layout::Original];
const TEXT_MODEL: &str = "this looks like a text model, for `dipper run`, or like one part of H3";

/// The folder of the original layout that holds a task's model.
fn partition(task: Task) -> &'static str {
    if task == Task::References { "Ref2VA" } else { "FL2VA" }
}

/// Whether a folder holds H3, or some of it, and not a text model.
pub fn is_video_folder(path: &Path) -> bool {
    let has = |name: &str| path.join(name).exists();
    ["model_index.json", "modular_model_index.json"].into_iter().any(has)
        || (["transformer", "transformer_ref", "FL2VA", "Ref2VA"].into_iter().any(has) && !has("config.json"))
}

/// The same for a name on the hub. A text model in the cache is known without the network.
pub fn is_video_repository(name: &str, settings: &hub::Settings) -> Result<bool> {
    let is_cached_text = || offline(settings).locate(name, &Selection::config()).is_ok();
    Ok(released::is_named(name) || (!is_cached_text() && settings.has_file(name, "model_index.json")?))
}

/// The same for either.
pub fn is_video_model(model: &str) -> Result<bool> {
    let (path, settings) = (Path::new(model), hub::Settings::from_environment());
    if path.is_dir() {
        return Ok(is_video_folder(path));
    }
    // The hub is not asked about what looks like a mistyped folder.
    is_video_repository(model, &if path.parent().is_some_and(Path::is_dir) { offline(&settings) } else { settings })
}

fn offline(settings: &hub::Settings) -> hub::Settings {
    hub::Settings { offline: true, ..settings.clone() }
}

/// Finds a task's model in a folder, which is the top of the repository, `FL2VA` or `Ref2VA`. Where both layouts are
/// there and none is named, one whose transformer has its weights is preferred.
pub fn find(path: &Path, task: Task, layout: Option<Layout>) -> Result<Folder> {
    let own_partition = own_partition(path)?;
    if let Some(other) = own_partition.as_ref().filter(|name| !name.eq_ignore_ascii_case(partition(task))) {
        let (task, wanted) = (task.name(), partition(task));
        let problem = format!(
            "holds the {other} transformer, and {task} needs {wanted}'s; name that folder, or the one above both"
        );
        return Err(Error::file(path, problem));
    }
    let candidates = match own_partition {
        Some(_) if layout == Some(Layout::Diffusers) => {
            return Err(Error::file(path, "is in the original layout; leave --layout out, or name the folder above"));
        }
        Some(_) => vec![Folder::new(path, Layout::Original)],
        None => {
            LAYOUTS.map(|layout| Folder::new(layout.pick(path.to_owned(), path.join(partition(task))), layout)).to_vec()
        }
    };
    let location = |folder: &Folder| {
        let [location, stem] = Transformer::location(folder.layout, task);
        (folder.path.join(location), stem)
    };
    // A download may have brought the configs and indexes of both layouts, and the shards of one, or some of them.
    let lacks_weights = |folder: &Folder| {
        let (path, stem) = location(folder);
        let mut files = path.read_dir().into_iter().flatten().flatten();
        let has_shard = files.any(|file| file.path().extension().is_some_and(|end| end == "safetensors"));
        (Checkpoint::open_named(path, stem).is_err(), !has_shard)
    };
    let present = candidates.into_iter().filter(|folder| layout.is_none_or(|named| named == folder.layout));
    let present = present.filter(|folder| location(folder).0.join("config.json").exists());
    present.min_by_key(lacks_weights).ok_or_else(|| {
        let places = LAYOUTS.iter().filter(|place| layout.is_none_or(|named| named == **place));
        let places = places
            .map(|layout| format!("{}{}/config.json", prefix(*layout, task), Transformer::location(*layout, task)[0]));
        let (places, task) = (places.collect::<Vec<_>>().join(" or "), task.name());
        let remedy = match path.join("config.json").exists() {
            true => TEXT_MODEL.into(),
            false => format!("name the folder of MiniMax H3, or fetch it with `dipper pull {HUB_NAME} --task {task}`"),
        };
        Error::file(path, format!("has no transformer for {task} ({places}); {remedy}"))
    })
}

/// What a folder of the original layout says that it is.
fn own_partition(path: &Path) -> Result<Option<String>> {
    let index = path.join("model_index.json");
    let Some(index) = index.exists().then(|| Config::read(index)).transpose()? else { return Ok(None) };
    Ok(index.has("_minimax_h3").then(|| index.section("_minimax_h3")?.get("partition")).transpose()?)
}

fn prefix(layout: Layout, task: Task) -> String {
    layout.pick(String::new(), format!("{}/", partition(task)))
}

/// How much of a repository is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// The configs and the tokenizer.
    Configs,
    /// Those, and the two decoders.
    Decoders,
    /// All that the task reads.
    Everything,
}

/// The files of one layout that a task needs.
pub fn selection(layout: Layout, task: Task, extent: Extent) -> Selection {
    let within = |file: &str| prefix(layout, task) + file;
    let ([location, stem], autoencoders) = (Transformer::location(layout, task), dipper_vae::files(layout));
    let own = ["model_index.json".into(), format!("{location}/config.json")];
    let others = dipper_prompt::FILES.iter().chain(&autoencoders.configs).copied().chain(shift_files(layout));
    let mut configs: Vec<_> = own.iter().map(String::as_str).chain(others).map(within).collect();
    configs.sort();
    configs.dedup();
    let mut selection = Selection::default().required(configs).optional(["LICENSE"]);
    if extent != Extent::Configs {
        selection =
            autoencoders.checkpoints.iter().fold(selection, |selection, stem| selection.checkpoint(within(stem)));
    }
    if extent == Extent::Everything {
        let is_read =
            move |name: &str| dipper_prompt::is_needed(name) && (task != Task::Text || !name.contains(".visual."));
        selection = selection
            .checkpoint(within(&format!("{location}/{stem}")))
            .checkpoint_partly(within("text_encoder/model"), is_read);
    }
    selection
}

/// Finds a task's model in a folder or by its name on the hub, and downloads what is missing. Unless a layout is named,
/// it is the one that the cache has most of.
pub fn locate(model: &str, task: Task, layout: Option<Layout>, extent: Extent) -> Result<Folder> {
    if Path::new(model).is_dir() {
        return find(Path::new(model), task, layout);
    }
    if Path::new(model).exists() {
        return Err(Error::file(Path::new(model), "is a file; name the folder that holds model_index.json"));
    }
    if released::is_named(model) && !model.contains('/') {
        return Err(Error::file(Path::new(model), format!("there is no such folder; on the hub it is {HUB_NAME}")));
    }
    let signs = [
        (task, Extent::Everything),
        (Task::Text, Extent::Decoders),
        (Task::References, Extent::Decoders),
        (task, extent),
    ];
    let cached = |(task, extent)| LAYOUTS.into_iter().find(|layout| is_cached(model, *layout, task, extent));
    let layout = layout.or_else(|| signs.into_iter().find_map(cached)).unwrap_or(LAYOUTS[0]);
    let settings = hub::Settings::from_environment();
    let has = |file| offline(&settings).has_file(model, file).unwrap_or(false);
    match settings.locate(model, &selection(layout, task, extent)) {
        Err(_) if has("config.json") && !has("model_index.json") => Err(Error::file(Path::new(model), TEXT_MODEL)),
        path => find(&path?, task, Some(layout)),
    }
}

/// For work that any task would do for: `usual`, unless only another can be had without a download.
pub fn task_at_hand(model: &str, usual: Task, extent: Extent) -> Task {
    let is_at_hand = |task: &Task| match Path::new(model).is_dir() {
        true => find(Path::new(model), *task, None).is_ok(),
        false => LAYOUTS.into_iter().any(|layout| is_cached(model, layout, *task, extent)),
    };
    [usual, Task::Text, Task::References].into_iter().find(is_at_hand).unwrap_or(usual)
}

fn is_cached(name: &str, layout: Layout, task: Task, extent: Extent) -> bool {
    offline(&hub::Settings::from_environment()).locate(name, &selection(layout, task, extent)).is_ok()
}
