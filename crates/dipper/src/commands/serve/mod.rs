//! `dipper serve`: the HTTP APIs.

mod network;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Args;
use dipper_batch::Scheduler;
use dipper_server::{Language, Log, RESERVED_BYTES, Server, Stop, TextModel, Timing};
use serde_json::json;

use super::video::signal::on_signal;
use crate::console::{note, print};
use crate::engine::Subject;
use crate::scheduling;
use crate::settings::{DEFAULT_MODEL, Settings};

#[derive(Args)]
#[command(after_help = "Examples:\n  dipper serve\n  dipper serve moonshotai/Kimi-K3 --port 8000 --memory 100GiB")]
pub struct Arguments {
    /// A folder, or a name on Hugging Face
    #[arg(default_value = DEFAULT_MODEL)]
    model: String,
    /// Drop this parameter from every request, where it would be refused; repeatable
    #[arg(long, value_name = "NAME")]
    ignore_parameter: Vec<String>,
    #[command(flatten)]
    flags: scheduling::Flags,
    #[command(flatten)]
    crowd: scheduling::Crowd,
    #[command(flatten)]
    network: network::Network,
}

pub fn run(arguments: &Arguments, settings: &Settings) -> Result<()> {
    let access = arguments.network.access()?;
    let subject = Subject::locate(&arguments.model)?;
    // Before the weights are read, so that a port in use costs no minutes. Early clients wait in the system's queue.
    let listener = arguments.network.listen()?;
    let (text, scheduler) = load_text(&arguments.model, &subject, arguments, settings)?;
    let server =
        Server { text: Some(text), video: None, access, timing: Timing::default(), log: Log::new(|line| note(line)) };

    let stop = Stop::default();
    let stopper = stop.clone();
    on_signal("stopping", Arc::default(), move || stopper.now())?;
    let url = format!("http://{}", listener.local_addr()?);
    note(format_args!("listening on {url}"));
    if settings.json {
        print(json!({"url": url}))?;
    }
    let outcome = server.run(listener, &stop).context("the server failed");
    scheduler.stop();
    outcome
}

fn load_text(
    model: &str,
    subject: &Subject,
    arguments: &Arguments,
    settings: &Settings,
) -> Result<(TextModel, Arc<Scheduler>)> {
    let language = Language::open(subject.folder.as_deref().expect("a located model has files"))?;
    if let Some(problem) = language.chat_problem() {
        note(format_args!("warning: only /v1/completions will work: {problem}"));
    }
    let scheduler = Arc::new(scheduling::start(settings, subject, &arguments.flags, &arguments.crowd, RESERVED_BYTES)?);
    let ignored_parameters = arguments.ignore_parameter.clone();
    Ok((TextModel { name: public_name(model), language, generator: scheduler.clone(), ignored_parameters }, scheduler))
}

/// A name on the hub, or a folder's own name: clients need not learn where it lies.
fn public_name(model: &str) -> String {
    let folder = Path::new(model).canonicalize().ok();
    folder.as_deref().and_then(Path::file_name).map_or(model.into(), |name| name.to_string_lossy().into_owned())
}
