//! Finds the folder that serves a task, on disk or on the hub.

use std::path::{Path, PathBuf};

use dipper_checkpoint::Config;
use dipper_checkpoint::hub::{self, Selection};
use dipper_network::{Folder, Layout};

use crate::model::shift_files;
use crate::transformer::Transformer;
use crate::{Error, Result, Task};

const LAYOUTS: [Layout; 2] = [Layout::Diffusers, Layout::Original];

/// The folder of the original layout that holds a task's model.
fn partition(task: Task) -> &'static str {
    if task == Task::References { "Ref2VA" } else { "FL2VA" }
}

/// Whether a folder holds H3, or some of it, and not a text model.
pub fn is_video_folder(path: &Path) -> bool {
    ["model_index.json", "modular_model_index.json", "transformer", "transformer_ref", "FL2VA", "Ref2VA"]
        .iter()
        .any(|name| path.join(name).exists() && !path.join("config.json").exists())
}

/// The same for a folder or a name on the hub. A text model in the cache is known without the network.
pub fn is_video_model(model: &str) -> Result<bool> {
    if Path::new(model).is_dir() {
        return Ok(is_video_folder(Path::new(model)));
    }
    let settings = hub::Settings::from_environment();
    let is_cached_text =
        hub::Settings { offline: true, ..settings.clone() }.locate(model, &Selection::config()).is_ok();
    Ok(!is_cached_text && settings.has_file(model, "model_index.json")?)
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
        Some(_) => vec![Folder::new(path, Layout::Original)],
        None => {
            LAYOUTS.map(|layout| Folder::new(layout.pick(path.to_owned(), path.join(partition(task))), layout)).to_vec()
        }
    };
    let has = |folder: &Folder, file: &dyn Fn(&str) -> String| {
        let [location, stem] = Transformer::location(folder.layout, task);
        folder.path.join(location).join(file(stem)).exists()
    };
    let has_weights =
        |folder: &Folder| ["", ".index.json"].iter().any(|end| has(folder, &|stem| format!("{stem}.safetensors{end}")));
    let present = candidates.into_iter().filter(|folder| layout.is_none_or(|named| named == folder.layout));
    let present = present.filter(|folder| has(folder, &|_| "config.json".into()));
    present.min_by_key(|folder| !has_weights(folder)).ok_or_else(|| {
        let places = LAYOUTS.iter().filter(|place| layout.is_none_or(|named| named == **place));
        let places = places
            .map(|layout| format!("{}{}/config.json", prefix(*layout, task), Transformer::location(*layout, task)[0]));
        let (places, task) = (places.collect::<Vec<_>>().join(" or "), task.name());
        let remedy = match path.join("config.json").exists() {
            true => "this looks like a text model, for `dipper run`, or like one part of H3".into(),
            false => format!(
                "name the folder of MiniMax H3, or fetch it with `dipper pull MiniMaxAI/MiniMax-H3 --task {task}`"
            ),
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

/// Finds a task's model in a folder or by its name on the hub. If neither layout is in the cache, it downloads one.
pub fn locate(model: &str, task: Task, layout: Option<Layout>, extent: Extent) -> Result<Folder> {
    if Path::new(model).is_dir() {
        return find(Path::new(model), task, layout);
    }
    let (settings, layouts) = (hub::Settings::from_environment(), layout.as_slice());
    let layouts = if layouts.is_empty() { &LAYOUTS } else { layouts };
    let look = |settings: &hub::Settings, layout: Layout| -> Result<(PathBuf, Layout)> {
        Ok((settings.locate(model, &selection(layout, task, extent))?, layout))
    };
    let offline = hub::Settings { offline: true, ..settings.clone() };
    let cached = layouts.iter().find_map(|layout| look(&offline, *layout).ok());
    let (path, layout) = cached.map_or_else(|| look(&settings, layouts[0]), Ok)?;
    find(&path, task, Some(layout))
}
