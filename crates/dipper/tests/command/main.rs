//! The command as its users meet it: arguments in; output, notes and an exit code out.

mod cache;
mod devices;
mod granite;
mod prompts;
mod refusals;
mod run;
mod scene;
mod tools;
mod video;
