//! Finds NVIDIA's libraries, or says how to install them.
//!
//! `cudarc` loads the driver. It would also load whichever NVRTC and cuBLASLt it meets first, and panic over a function
//! that they lack, so those two are chosen and bound here.

mod bindings;
mod places;

use std::env::consts::OS;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use dipper_ops::Error;
use libloading::Library;

pub use bindings::{cublaslt, nvrtc};

/// How to get a driver.
pub const DRIVER_REMEDY: &str = if cfg!(windows) {
    "install a current one from nvidia.com/drivers"
} else {
    "install a current one (on Ubuntu: `sudo ubuntu-drivers install`)"
};

/// The major versions of CUDA that are known to work, best first.
const MAJOR_VERSIONS: [i32; 2] = [13, 12];

/// Whether NVIDIA's driver is installed, whatever its state.
pub fn has_driver() -> bool {
    static HAS_DRIVER: OnceLock<bool> = OnceLock::new();
    // SAFETY: loading the driver runs only its own initialisers.
    *HAS_DRIVER.get_or_init(|| unsafe { cudarc::driver::sys::is_culib_present() })
}

/// Fails unless NVIDIA's driver is installed.
pub fn load_driver() -> Result<(), Error> {
    match (has_driver(), OS) {
        (true, _) => Ok(()),
        (false, "macos") => Err(Error::Unavailable("CUDA does not run on a Mac; use --device metal".into())),
        (false, _) => Err(Error::Unavailable(format!("NVIDIA's driver (libcuda) is missing; {DRIVER_REMEDY}"))),
    }
}

/// Loads an NVRTC and a cuBLASLt that a driver of this version can run and that know this architecture.
pub fn load_toolkit(driver_version: i32, architecture: u32) -> Result<(), Error> {
    if nvrtc::FUNCTIONS.get().is_some() && cublaslt::FUNCTIONS.get().is_some() {
        return Ok(());
    }
    let search = Search { folders: places::folders(&|name| std::env::var_os(name)), driver: driver_version / 1000 };
    let compiler = search.find("NVRTC", "nvrtc", |library, folder| accept_nvrtc(library, folder, architecture));
    let products = search.find("cuBLASLt", "cublasLt", |library, _| accept_cublaslt(library, architecture));
    match (compiler, products) {
        (Ok(compiler), Ok(products)) => {
            nvrtc::FUNCTIONS.get_or_init(|| compiler);
            cublaslt::FUNCTIONS.get_or_init(|| products);
            Ok(())
        }
        (compiler, products) => {
            let lacks: Vec<_> = compiler.err().into_iter().chain(products.err()).collect();
            Err(Error::Unavailable(format!("CUDA needs {}; run `{}`", lacks.join(" and "), search.install_command())))
        }
    }
}

/// Why a library will not do.
type Flaw = String;

struct Search {
    folders: Vec<PathBuf>,
    /// The newest major version that the driver runs.
    driver: i32,
}

impl Search {
    /// The best library that `accept` takes. If there is none, the error names it, and the flaw of one that is there.
    fn find<T>(&self, name: &str, stem: &str, accept: impl Fn(Library, &Path) -> Result<T, Flaw>) -> Result<T, String> {
        let mut rejected = None;
        for major in MAJOR_VERSIONS {
            // With no folder, the system's loader searches its own.
            for folder in [Path::new("")].into_iter().chain(self.folders.iter().map(AsRef::as_ref)) {
                let path = folder.join(file_name(stem, major));
                let is_there = path.is_absolute() && path.is_file();
                let flaw = if major > self.driver {
                    is_there.then(|| "is newer than the driver".into())
                } else {
                    match open(&path).map(|library| accept(library, folder)) {
                        Ok(Ok(accepted)) => return Ok(accepted),
                        Ok(Err(flaw)) => Some(flaw),
                        Err(reason) => is_there.then(|| format!("cannot be loaded: {reason}")),
                    }
                };
                rejected = flaw.map(|flaw| format!("{} {flaw}", path.display())).or(rejected);
            }
        }
        Err(format!("{name} ({})", rejected.unwrap_or("not found".into())))
    }

    /// It installs into a folder of Dipper's, since many systems do not let pip touch their own.
    fn install_command(&self) -> String {
        let packages = match self.driver {
            13.. => r#""nvidia-cuda-nvrtc==13.*" "nvidia-cublas==13.*""#,
            _ => "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12",
        };
        let folder = places::own_packages(&|name| std::env::var_os(name));
        let target = folder.map_or(String::new(), |folder| format!(r#" --target "{}""#, folder.display()));
        format!("pip install --upgrade{target} {packages}")
    }
}

fn file_name(stem: &str, major: i32) -> String {
    match (OS, stem) {
        ("windows", "nvrtc") => format!("nvrtc64_{major}0_0.dll"),
        ("windows", _) => format!("{stem}64_{major}.dll"),
        _ => format!("lib{stem}.so.{major}"),
    }
}

fn open(path: &Path) -> Result<Library, Flaw> {
    // SAFETY: NVIDIA's libraries run only their own initialisers.
    unsafe { Library::new(path.as_os_str()) }.map_err(|error| {
        // The system's own words are in the source.
        std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
    })
}

fn accept_nvrtc(library: Library, folder: &Path, architecture: u32) -> Result<nvrtc::Functions, Flaw> {
    let functions = nvrtc::Functions::bind(library)?;
    let [mut major, mut minor, mut count] = [0; 3];
    // SAFETY: the first two calls write integers, and the last as many as the second said.
    let known = unsafe {
        let _ = ((functions.nvrtcVersion)(&mut major, &mut minor), (functions.nvrtcGetNumSupportedArchs)(&mut count));
        let mut known = vec![0; count.max(0) as usize];
        let _ = (functions.nvrtcGetSupportedArchs)(known.as_mut_ptr());
        known
    };
    if !known.contains(&(architecture as i32)) {
        return Err(format!("does not know sm_{architecture}"));
    }
    if (architecture, major, minor) == (90, 12, 0) {
        return Err("lacks some of sm_90's instructions".into());
    }
    // NVRTC asks the loader for this one by name, and gets it from outside the loader's folders only if it is loaded.
    let name = match OS {
        "windows" => format!("nvrtc-builtins64_{major}{minor}.dll"),
        _ => format!("libnvrtc-builtins.so.{major}.{minor}"),
    };
    let builtins = open(&folder.join(&name)).or_else(|_| open(Path::new(&name)));
    std::mem::forget(builtins.map_err(|_| format!("lacks its {name}"))?);
    Ok(functions)
}

fn accept_cublaslt(library: Library, architecture: u32) -> Result<cublaslt::Functions, Flaw> {
    const BLACKWELL: u32 = 100;
    /// Version 12.8.
    const FIRST_FOR_BLACKWELL: usize = 120_800;
    let functions = cublaslt::Functions::bind(library)?;
    // SAFETY: the call has no arguments.
    if architecture >= BLACKWELL && unsafe { (functions.cublasLtGetVersion)() } < FIRST_FOR_BLACKWELL {
        return Err(format!("does not know sm_{architecture}"));
    }
    Ok(functions)
}
