//! Lets a long run stop in good order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

use crate::console::note;

/// The exit status of a run that was told to stop, as shells report one that Ctrl-C ended.
pub const INTERRUPTED: u8 = 130;

/// A flag that Ctrl-C or a request to terminate sets. A second one ends the process at once.
pub fn stop_on_signal() -> Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    on_signal("stopping after this block", stop.clone(), || {})?;
    Ok(stop)
}

/// At Ctrl-C or a request to terminate, sets `flag`, says `notice` and does `action`. If the flag is set already, the
/// process ends at once.
pub fn on_signal(notice: &'static str, flag: Arc<AtomicBool>, action: impl Fn() + Send + 'static) -> Result<()> {
    let handle = move || {
        if flag.swap(true, Ordering::Relaxed) {
            std::process::exit(INTERRUPTED.into());
        }
        note(format_args!("\n{notice}; Ctrl-C again stops at once"));
        action();
    };
    // The handler takes hang-ups too, which a run under `nohup` is meant to outlive.
    let ignored_before = ignore_hang_ups();
    ctrlc::set_handler(handle).context("cannot listen for Ctrl-C")?;
    if ignored_before {
        ignore_hang_ups();
    }
    Ok(())
}

/// Runs `work`, which never looks at the flag, so that the first signal ends the process as a second one would.
pub fn abruptly<T>(stop: &AtomicBool, work: impl FnOnce() -> dipper_video::Result<T>) -> dipper_video::Result<T> {
    if stop.swap(true, Ordering::Relaxed) {
        return Err(dipper_network::Error::Interrupted.into());
    }
    let outcome = work();
    stop.store(false, Ordering::Relaxed);
    outcome
}

/// Returns whether they were ignored already.
#[cfg(unix)]
fn ignore_hang_ups() -> bool {
    // SAFETY: ignoring a signal installs no code.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) == libc::SIG_IGN }
}

#[cfg(not(unix))]
fn ignore_hang_ups() -> bool {
    false
}
