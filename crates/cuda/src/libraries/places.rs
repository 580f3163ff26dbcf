//! The folders that the toolkit, conda and pip put libraries in. Distributions use those of the system's loader.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Reads an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<OsString>;

/// Where libraries are within a toolkit or a conda environment.
const IN_TOOLKIT: [&str; 7] = ["lib64", "lib", "targets/*/lib", "bin/x64", "bin", "Library/bin/x64", "Library/bin"];
/// Where packages are within an installation of Python or a virtual environment.
const IN_PYTHON: [&str; 4] =
    ["lib/python3*/site-packages", "lib64/python3*/site-packages", "lib/python3*/dist-packages", "Lib/site-packages"];
/// Where libraries are among packages.
const IN_PACKAGES: [&str; 4] = ["nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64", "torch/lib"];

/// The folder that Dipper's own advice installs packages in.
pub fn own_packages(environment: Environment) -> Option<PathBuf> {
    let (variable, folder) =
        if cfg!(windows) { ("LOCALAPPDATA", r"dipper\cuda") } else { ("HOME", ".local/share/dipper/cuda") };
    Some(PathBuf::from(environment(variable)?).join(folder)).filter(|folder| folder.is_absolute())
}

/// The folders that exist: first those that were chosen on purpose, then the user's, then the system's.
pub fn folders(environment: Environment) -> Vec<PathBuf> {
    // A relative path would load code from wherever Dipper is started.
    let named = |variables: &[&str]| -> Vec<PathBuf> {
        let lists = variables.iter().filter_map(|variable| environment(variable));
        lists
            .flat_map(|list| std::env::split_paths(&list).collect::<Vec<_>>())
            .filter(|path| path.is_absolute())
            .collect()
    };
    let system = if cfg!(windows) { Vec::new() } else { vec![PathBuf::from("/")] };
    // A program lies in its installation's `bin` or `Scripts`, or on Windows at its top.
    let on_path: Vec<_> =
        named(&["PATH"]).iter().flat_map(|folder| folder.ancestors().take(2).map(Path::to_owned)).collect();

    let pythons = [
        named(&["VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONUSERBASE"]),
        below(&named(&["HOME"]), &[".local", ".pyenv/versions/*"]),
        below(&named(&["LOCALAPPDATA"]), &["Programs/Python/Python3*"]),
        on_path.clone(),
        below(&system, &["usr/local", "usr"]),
    ];
    let packages = [
        named(&["PYTHONPATH"]),
        below(&pythons.concat(), &IN_PYTHON),
        below(&named(&["APPDATA"]), &["Python/Python3*/site-packages"]),
    ];
    let toolkits = [
        below(&system, &["usr/local/cuda*", "opt/cuda*"]),
        below(&named(&["ProgramFiles"]), &["NVIDIA GPU Computing Toolkit/CUDA/v*"]),
        on_path,
    ];
    let mut folders = [
        below(own_packages(environment).as_slice(), &IN_PACKAGES),
        below(&named(&["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]), &IN_TOOLKIT),
        below(&packages.concat(), &IN_PACKAGES),
        below(&toolkits.concat(), &IN_TOOLKIT),
    ]
    .concat();
    let mut seen = std::collections::HashSet::new();
    folders.retain(|folder| seen.insert(folder.clone()));
    folders
}

/// The folders that match any of the patterns in any of the roots. A part that ends in `*` stands for all names that
/// begin like it.
fn below(roots: &[PathBuf], patterns: &[&str]) -> Vec<PathBuf> {
    let step = |folder: PathBuf, part: &str| {
        let Some(start) = part.strip_suffix('*') else { return vec![folder.join(part)] };
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        let mut found: Vec<_> = entries
            .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(start.as_bytes()))
            .map(|entry| entry.path())
            .collect();
        found.sort_by(|first, second| second.cmp(first));
        found
    };
    let matches = |root: &PathBuf, pattern: &str| {
        pattern.split('/').fold(vec![root.clone()], |folders, part| {
            folders.into_iter().flat_map(|folder| step(folder, part)).filter(|folder| folder.is_dir()).collect()
        })
    };
    roots.iter().flat_map(|root| patterns.iter().flat_map(|pattern| matches(root, pattern))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_installing_is_searched_and_the_most_deliberate_first() {
        let root = tempfile::tempdir().unwrap();
        let environment = |name: &str| {
            let folder = match name {
                "HOME" | "LOCALAPPDATA" => "home",
                "APPDATA" => "roaming",
                "CUDA_HOME" => "toolkit",
                "CONDA_PREFIX" => "conda",
                "VIRTUAL_ENV" => "venv",
                "PATH" => "python/bin",
                "ProgramFiles" => "programs",
                _ => return None,
            };
            Some(root.path().join(folder).into())
        };
        let mut expected = vec![own_packages(&environment).unwrap().join("nvidia/cu13/lib")];
        expected.extend(
            [
                "toolkit/lib64",
                "conda/targets/x86_64-linux/lib",
                "venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib",
                "venv/lib/python3.12/site-packages/nvidia/cublas/lib",
                "home/.local/lib/python3.11/site-packages/nvidia/cu13/lib",
                "python/lib/python3/dist-packages/torch/lib",
                "roaming/Python/Python313/site-packages/nvidia/cu13/bin/x86_64",
                "programs/NVIDIA GPU Computing Toolkit/CUDA/v13.0/bin/x64",
            ]
            .map(|folder| root.path().join(folder)),
        );
        expected.iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
        let mut found = folders(&environment);
        found.retain(|folder| expected.contains(folder));
        assert_eq!(found, expected);
    }

    #[test]
    fn the_working_folder_is_never_searched() {
        assert!(folders(&|_| Some("..".into())).iter().all(|folder| folder.is_absolute()));
        assert_eq!(own_packages(&|_| Some("".into())), None);
    }
}
