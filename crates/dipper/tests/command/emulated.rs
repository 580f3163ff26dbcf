//! `--device cuda` on the emulator, and with its libraries where people's installations put them.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::scene::{DIPPER, Expect, GREEDY, Scene, fixture, number, repository};

/// `dipper` with a line of arguments, on the emulator.
fn emulated(scene: &Scene, line: &str) -> Command {
    let mut command = scene.program(repository().join("tools/emulator/run").to_str().unwrap());
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    command.env("CARGO_TARGET_DIR", target).arg(DIPPER).args(shlex::split(line).unwrap());
    command
}

/// A machine with only NVIDIA's driver, and no Vulkan.
struct Gamer(Scene);

impl Gamer {
    fn new() -> Self {
        let scene = Scene::new();
        emulated(&scene, "--version").succeeds();
        let gamer = Self(scene);
        gamer.install("driver", "driver", |name| Some(name.into()));
        gamer
    }

    /// Copies the files of one of the emulator's libraries, under the names that `rename` gives.
    fn install(&self, library: &str, folder: &str, rename: impl Fn(&str) -> Option<String>) {
        let (built, folder) = (Path::new(env!("CARGO_TARGET_TMPDIR")).join("../emulator"), self.0.path(folder));
        fs::create_dir_all(&folder).unwrap();
        for file in fs::read_dir(built.join(library)).unwrap().map(Result::unwrap) {
            if let Some(name) = rename(file.file_name().to_str().unwrap()) {
                fs::copy(file.path(), folder.join(name)).unwrap();
            }
        }
    }

    fn install_toolkit(&self, folder: &str, major: &str) {
        let rename = |name: &str| Some(name.strip_suffix(".13").map_or(name.into(), |stem| format!("{stem}.{major}")));
        ["nvrtc", "cublaslt"].into_iter().for_each(|library| self.install(library, folder, rename));
    }

    /// A command that opens the device, and is refused before it runs a kernel.
    fn dipper(&self, device: &str) -> Command {
        let mut command = self.0.run(&fixture("granite"), &format!("--ids 1 --memory 1MiB --device {device}"));
        for name in ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV", "PYTHONPATH", "PATH"] {
            command.env_remove(name);
        }
        command.env("HOME", self.0.path("user")).env("LD_LIBRARY_PATH", self.0.path("driver"));
        command.envs(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].map(|name| (name, self.0.path("no-driver.json"))));
        command
    }
}

/// What shows that the device has opened.
const OPENED: [&str; 1] = ["--memory"];

#[test]
#[ignore = "needs the emulator, and a machine with no CUDA"]
fn what_is_missing_is_named_with_the_command_that_installs_it() {
    let gamer = Gamer::new();
    let no_driver = |device: &str| {
        let mut command = gamer.dipper(device);
        command.env_remove("LD_LIBRARY_PATH");
        command
    };
    no_driver("cuda").is_refused(&["driver (libcuda) is missing", "ubuntu-drivers install"]);
    let notes = no_driver("auto").is_refused(&OPENED);
    assert!(!notes.contains("CUDA") && !notes.contains("NVIDIA"), "{notes}");

    let (own, packages) = ("user/.local/share/dipper/cuda", r#""nvidia-cuda-nvrtc==13.*" "nvidia-cublas==13.*""#);
    let advice = format!(r#"`pip install --upgrade --target "{}" {packages}`"#, gamer.0.path(own).display());
    gamer.dipper("cuda").is_refused(&["NVRTC (not found) and cuBLASLt (not found)", &advice]);
    gamer.dipper("auto").is_refused(&["trying Vulkan", &advice, "no GPU is used"]);
    gamer.dipper("cuda").env("EMULATED_DRIVER", "12040").is_refused(&["nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12"]);
    gamer.dipper("cuda").env("EMULATED_DRIVER", "11080").is_refused(&["older than CUDA 12", "ubuntu-drivers"]);
    gamer.dipper("cuda").env("EMULATED_ARCHITECTURE", "75").is_refused(&["older than Ampere", "--device vulkan"]);

    let folder = &format!("{own}/nvidia/cu13/lib");
    gamer.install("nvrtc", folder, |name| (!name.contains("builtins")).then(|| name.into()));
    gamer.dipper("cuda").is_refused(&["lacks its libnvrtc-builtins.so.13.", &advice]);
    gamer.install("nvrtc", folder, |name| Some(name.into()));
    gamer.dipper("cuda").is_refused(&["CUDA needs cuBLASLt (not found);"]);
    fs::write(gamer.0.path(folder).join("libcublasLt.so.13"), "half a download").unwrap();
    gamer.dipper("cuda").is_refused(&["libcublasLt.so.13 cannot be loaded", &advice]);
    gamer.install("nvrtc", folder, |name| (name == "libnvrtc.so.13").then(|| "libcublasLt.so.13".into()));
    gamer.dipper("cuda").is_refused(&["lacks the function cublasLtCreate", &advice]);
    gamer.install_toolkit(folder, "13");
    gamer.dipper("cuda").is_refused(&OPENED);
    gamer.dipper("cuda").env("EMULATED_ARCHITECTURE", "130").is_refused(&["does not know sm_130", &advice]);
}

#[test]
#[ignore = "needs the emulator, and a machine with no CUDA"]
fn a_version_that_the_driver_runs_is_taken_from_wherever_it_is() {
    let gamer = Gamer::new();
    let on_12 = || {
        let mut command = gamer.dipper("cuda");
        command.env("EMULATED_DRIVER", "12080").env("CUDA_HOME", gamer.0.path("toolkit"));
        command
    };
    gamer.install_toolkit("toolkit/lib64", "13");
    on_12().is_refused(&["toolkit/lib64/libnvrtc.so.13 is newer than the driver", "-cu12"]);
    on_12().env("EMULATED_DRIVER", "13000").is_refused(&OPENED);
    gamer.install_toolkit("venv/lib/python3.12/site-packages/nvidia/cublas/lib", "12");
    on_12().env("VIRTUAL_ENV", gamer.0.path("venv")).is_refused(&OPENED);
    gamer.install_toolkit("user/.local/lib/python3.10/site-packages/nvidia/cuda_nvrtc/lib", "12");
    gamer.dipper("cuda").is_refused(&OPENED);
}

#[test]
#[ignore = "needs the emulator"]
fn auto_takes_the_card_which_answers_as_the_cpu_does_and_keeps_its_kernels() {
    let (scene, model) = (Scene::new(), fixture("granite"));
    let flags = format!("{GREEDY} --ids 5,6,7 --max-tokens 6 --threads 1");
    let run = |more: &str| emulated(&scene, &format!("run {} {flags} {more}", model.display()));
    let answer = run("--profile").json();
    assert_eq!(answer["device"], "cuda");
    assert_eq!(answer["output_ids"], scene.run(&model, &flags).json()["output_ids"]);
    assert_eq!(number(&answer["profile"]["decode"]["cpu"]["launches"]), 0.0);

    assert!(scene.dipper("cache list").succeeds().output.contains("compiled CUDA kernels"));
    let kernels = scene.path("home/dipper/kernels-v1");
    let damaged = fs::read_dir(&kernels).unwrap().next().unwrap().unwrap().path();
    fs::write(&damaged, "cut short").unwrap();
    assert_eq!(run("").json()["output_ids"], answer["output_ids"]);
    assert!(fs::metadata(&damaged).unwrap().len() > 1000);

    scene.dipper("cache clear").succeeds();
    assert_eq!(run("--no-cache").json()["output_ids"], answer["output_ids"]);
    assert!(!kernels.exists());
}

#[test]
#[ignore = "needs the emulator"]
fn a_full_card_is_an_error_with_a_remedy_or_under_auto_gives_way() {
    let scene = Scene::new();
    let run = |device: &str, mebibytes: &str| {
        let line = format!("run {} --ids 1 --max-tokens 1 --device {device}", fixture("granite").display());
        let mut command = emulated(&scene, &line);
        command.env("EMULATED_MEBIBYTES", mebibytes);
        command
    };
    run("cuda", "1").is_refused(&["out of GPU memory", "close other programs"]);
    run("cuda", "200").is_refused(&["--gpu-memory"]);
    assert_eq!(run("auto", "200").json()["device"], "cpu");
    emulated(&scene, "verify --cuda-forms 80 --device cpu").is_refused(&["--cuda-forms needs --device cuda"]);
    emulated(&scene, "verify --cuda-forms 90").is_refused(&["80, 86, 89, 120"]);
}
