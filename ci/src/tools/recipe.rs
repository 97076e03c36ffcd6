//! The ways in which a tool is fetched or built.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use super::{find, install};
use crate::process::capture;
use crate::system::{COMPILER, MICROMAMBA, PYTHON, require};
use crate::{os, repository};

/// What every CMake project in `tests/hosts` includes.
const HOST_OPTIONS: &str = "tests/hosts/host_options.cmake";

/// How to make a tool's folder.
#[derive(Debug)]
pub enum Recipe {
    /// A Python environment with these packages.
    Python { packages: &'static [&'static str] },
    /// A prefix of conda-forge packages, with or without what they depend on.
    Conda { packages: &'static [&'static str], dependencies: bool },
    /// A conda-forge prefix with a Python of its own, and in it a PyPI wheel without what that depends on.
    CondaWheel { packages: &'static [&'static str], wheel: &'static str },
    /// A folder out of a PyPI source archive.
    PypiSource { package: &'static str, version: &'static str, sha256: &'static str, folder: &'static str },
    /// A folder out of a PyPI wheel, under its own name.
    PypiWheel { package: &'static str, version: &'static str, folder: &'static str },
    /// The `bin` folder that one of our CMake projects builds from the tool `source`.
    CMake { project: &'static str, source: &'static str },
    /// The same, for a project that links the libraries of the tool `built`.
    CMakeAddition { project: &'static str, source: &'static str, built: &'static str },
    /// What one of our Python scripts writes into the folder that it is given. The folders of the tools `inputs` follow that.
    Script { script: &'static str, inputs: &'static [&'static str] },
}

impl Recipe {
    /// A hash that changes when the pins or the files behind this recipe do.
    pub fn digest(&self) -> Result<String> {
        let mut inputs = format!("{self:?}").into_bytes();
        match *self {
            // The digest of what is built covers its source.
            Self::CMake { project, source } | Self::CMakeAddition { project, built: source, .. } => {
                inputs.extend(find(source)?.recipe.digest()?.bytes());
                inputs.extend(fs::read(repository().join(HOST_OPTIONS))?);
                let files = fs::read_dir(repository().join(project))?.map(|entry| Ok(entry?.path()));
                for file in files.collect::<Result<BTreeSet<_>>>()? {
                    inputs.extend(fs::read(file)?);
                }
            }
            Self::Script { script, inputs: tools } => {
                inputs.extend(fs::read(repository().join(script))?);
                for tool in tools {
                    inputs.extend(find(tool)?.recipe.digest()?.bytes());
                }
            }
            Self::Python { .. }
            | Self::Conda { .. }
            | Self::CondaWheel { .. }
            | Self::PypiSource { .. }
            | Self::PypiWheel { .. } => {}
        }
        Ok(sha256(&inputs))
    }

    /// Creates and fills `destination`.
    pub fn install(&self, destination: &Path) -> Result<()> {
        match *self {
            Self::Python { packages } => {
                require([&PYTHON])?;
                capture(Command::new("python3").args(["-m", "venv"]).arg(destination))?;
                let pip = os::python_programs(destination).join("pip");
                capture(Command::new(pip).args(["install", "--no-compile"]).args(packages))?;
            }
            Self::Conda { packages, dependencies } => {
                require([&MICROMAMBA])?;
                capture(
                    Command::new("micromamba")
                        .args([
                            "create",
                            "--yes",
                            "--override-channels",
                            "--channel",
                            "conda-forge",
                            "--prefix",
                        ])
                        .arg(destination)
                        .args((!dependencies).then_some("--no-deps"))
                        .args(packages),
                )?;
            }
            Self::CondaWheel { packages, wheel } => {
                Self::Conda { packages, dependencies: true }.install(destination)?;
                let pip = os::python_programs(destination).join("pip");
                capture(Command::new(pip).args(["install", "--no-deps", "--only-binary", ":all:", wheel]))?;
            }
            Self::PypiSource { package, version, sha256, folder } => {
                unpack_source(package, version, sha256, folder, destination)?;
            }
            Self::PypiWheel { package, version, folder } => {
                let unpacked = destination.join("wheel");
                capture(
                    python_program("pip")?
                        .args(["install", "--no-deps", "--no-compile", "--only-binary", package, "--target"])
                        .arg(&unpacked)
                        .arg(format!("{package}=={version}")),
                )?;
                let name = folder.rsplit('/').next().unwrap_or(folder);
                fs::rename(unpacked.join(folder), destination.join(name))?;
                fs::remove_dir_all(unpacked)?;
            }
            Self::CMake { project, source } => build(project, source, None, destination)?,
            Self::CMakeAddition { project, source, built } => {
                build(project, source, Some(&install(built)?), destination)?;
            }
            Self::Script { script, inputs } => {
                let inputs = inputs.iter().map(|tool| install(tool)).collect::<Result<Vec<_>>>()?;
                fs::create_dir(destination)?;
                capture(
                    python_program("python")?.arg(repository().join(script)).arg(destination).args(inputs),
                )?;
            }
        }
        Ok(())
    }
}

fn unpack_source(
    package: &str,
    version: &str,
    expected: &str,
    folder: &str,
    destination: &Path,
) -> Result<()> {
    let downloads = destination.join("downloads");
    fs::create_dir_all(&downloads)?;
    // pip runs the archive's build backend to read its metadata; our environment has that pinned.
    capture(
        python_program("pip")?
            .args(["download", "--no-deps", "--no-build-isolation", "--no-binary", package])
            .arg(format!("{package}=={version}"))
            .current_dir(&downloads),
    )?;
    let top = format!("{}-{version}", package.replace('-', "_"));
    let archive = downloads.join(format!("{top}.tar.gz"));
    let actual = sha256(&fs::read(&archive)?);
    ensure!(actual == expected, "{top}.tar.gz has the SHA-256 {actual}, not the pinned {expected}");

    let member = format!("{top}/{folder}");
    let depth = format!("--strip-components={}", member.split('/').count());
    capture(Command::new("tar").arg("-xzf").arg(&archive).args([depth, member]).current_dir(destination))?;
    Ok(fs::remove_dir_all(downloads)?)
}

fn build(project: &str, source: &str, built: Option<&Path>, destination: &Path) -> Result<()> {
    require([&COMPILER])?;
    let ninja = python_program("ninja")?;
    let objects = destination.join("build");
    capture(
        python_program("cmake")?
            .args(["-G", "Ninja", "-S"])
            .arg(repository().join(project))
            .arg("-B")
            .arg(&objects)
            .arg(format!("-DCMAKE_MAKE_PROGRAM={}", ninja.get_program().display()))
            .arg(format!("-DHOST_SOURCE={}", install(source)?.display()))
            .args(built.map(|folder| format!("-DHOST_BUILT={}", folder.display()))),
    )?;
    let jobs = std::thread::available_parallelism()?.to_string();
    capture(python_program("cmake")?.arg("--build").arg(&objects).args(["--parallel", &jobs]))?;
    fs::rename(objects.join("bin"), destination.join("bin"))?;
    Ok(fs::remove_dir_all(objects)?)
}

fn python_program(name: &str) -> Result<Command> {
    Ok(Command::new(os::python_programs(&install("python")?).join(name)))
}

fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}
