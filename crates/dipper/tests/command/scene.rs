//! Runs the command in a folder of its own, with its own `HF_HOME` and no network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

pub const DIPPER: &str = env!("CARGO_BIN_EXE_dipper");

/// The flags under which a model gives its oracle's tokens.
pub const GREEDY: &str = "--precision exact --temperature 0";

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub fn fixture(name: &str) -> PathBuf {
    repository().join("fixtures/text").join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// One of the cases in a model's `cases.json`.
pub fn case(model: &Path, name: &str) -> Value {
    let cases = read_json(&model.join("cases.json"));
    cases["cases"].as_array().unwrap().iter().find(|case| case["name"] == name).unwrap().clone()
}

/// The flags that ask for a case's answer.
pub fn flags_of(case: &Value) -> String {
    format!("{GREEDY} --ids {} --max-tokens {}", case["input_ids"], length(&case["greedy_ids"]))
}

pub fn length(list: &Value) -> usize {
    list.as_array().unwrap().len()
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// The shape and values of an F32 tensor in a safetensors file.
pub fn tensor(path: &Path, name: &str) -> (Vec<usize>, Vec<f32>) {
    let bytes = fs::read(path).unwrap();
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    assert_eq!(tensor.dtype(), Dtype::F32);
    (tensor.shape().to_vec(), tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
}

pub struct Scene(TempDir);

impl Scene {
    /// Under the target folder, since the system's temporary one may be memory, which has no direct reads.
    pub fn new() -> Self {
        Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A copy of a fixture, to damage.
    pub fn copy(&self, name: &str, to: &str) -> PathBuf {
        let folder = self.path(to);
        fs::create_dir_all(&folder).unwrap();
        for file in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            fs::write(folder.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
        folder
    }

    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).stdin(Stdio::null());
        command.env("HF_HOME", self.path("home")).env("HF_HUB_CACHE", self.path("home/hub")).env("HF_HUB_OFFLINE", "1");
        command
    }

    /// `dipper` with a line of arguments, quoted as for a shell. Unless they say otherwise, it uses one thread of the CPU.
    pub fn dipper(&self, line: &str) -> Command {
        let mut command = self.program(DIPPER);
        command.args(shlex::split(line).unwrap());
        for [flag, value] in [["--device", "cpu"], ["--threads", "1"]] {
            if !line.contains(flag) {
                command.args([flag, value]);
            }
        }
        command
    }

    /// `dipper run` on a model.
    pub fn run(&self, model: &Path, flags: &str) -> Command {
        let mut command = self.dipper(&format!("run {flags}"));
        command.arg(model);
        command
    }
}

/// What a finished command wrote.
#[derive(Debug)]
pub struct Printed {
    pub output: String,
    pub notes: String,
}

/// The ways in which a command is expected to end.
pub trait Expect {
    fn ends_with_one_of(&mut self, codes: &[i32]) -> Printed;

    #[track_caller]
    fn succeeds(&mut self) -> Printed {
        self.ends_with_one_of(&[0])
    }

    /// Succeeds under `--json`, with one object as its whole output.
    fn json(&mut self) -> Value;

    /// Fails with no output, and with each of `words` in its message, which is returned.
    #[track_caller]
    fn is_refused(&mut self, words: &[&str]) -> String {
        let Printed { output, notes } = self.ends_with_one_of(&[1, 2]);
        assert_eq!(output, "");
        assert!(words.iter().all(|word| notes.contains(word)), "expected {words:?} in: {notes}");
        notes
    }
}

impl Expect for Command {
    #[track_caller]
    fn ends_with_one_of(&mut self, codes: &[i32]) -> Printed {
        let Output { status, stdout, stderr } = self.output().unwrap();
        let printed = Printed { output: String::from_utf8(stdout).unwrap(), notes: String::from_utf8(stderr).unwrap() };
        assert!(status.code().is_some_and(|code| codes.contains(&code)), "{self:?}: {status}, {printed:?}");
        printed
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.arg("--json").succeeds().output).unwrap()
    }
}
