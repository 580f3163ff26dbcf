//! The command as its users meet it: arguments in; output, notes and an exit code out.

mod cache;
mod chat;
mod devices;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod emulated;
mod granite;
mod images;
mod prompts;
mod refusals;
mod run;
mod scene;
mod serve;
mod tools;
mod video;
