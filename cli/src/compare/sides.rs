//! The user's llama.cpp, and the two backends in it.

use std::env;
use std::path::{Path, PathBuf, absolute};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::process;
use crate::host::Host;

/// The programs of one llama.cpp.
pub struct Llama {
    pub bench: Host,
    pub perplexity: Option<Host>,
}

impl Llama {
    /// `named` is its folder, or any of its programs by path or by a name on `PATH`.
    pub fn find(named: Option<&Path>) -> Result<Self> {
        let folders = match named {
            Some(folder) if folder.is_dir() => vec![folder.into(), folder.join("bin")],
            Some(program) if program.is_file() => folders_of(program)?,
            Some(name) => {
                folders_of(&on_path(name).with_context(|| format!("cannot find {}", name.display()))?)?
            }
            None => folders_of(
                &on_path("llama-bench".as_ref())
                    .or_else(|| on_path("llama".as_ref()))
                    .context("llama-bench is not on PATH; name your llama.cpp with --host")?,
            )?,
        };
        let tool = |name: &str| {
            let alone = folders.iter().map(|folder| (folder.join(format!("llama-{name}")), None));
            let together = folders.iter().map(|folder| (folder.join("llama"), Some(name)));
            let (program, tool) = alone.chain(together).find(|(program, _)| program.is_file())?;
            Some(Host::new(&Vec::from_iter([program.into()].into_iter().chain(tool.map(Into::into)))))
        };
        let bench = tool("bench").with_context(|| format!("{} has no llama-bench", folders[0].display()))?;
        Ok(Self { bench, perplexity: tool("perplexity") })
    }
}

fn on_path(name: &Path) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(name)).find(|file| file.is_file())
}

/// Where a program's neighbours are. It may be a link into a folder that has more of them.
fn folders_of(program: &Path) -> Result<Vec<PathBuf>> {
    Ok([absolute(program)?, program.canonicalize()?]
        .iter()
        .flat_map(|file| file.parent())
        .map(Into::into)
        .collect())
}

/// A device as llama-bench lists it.
#[derive(Clone)]
pub struct Listed {
    pub name: String,
    pub description: String,
}

/// A backend, and the devices of it that run the model.
pub struct Side {
    /// What the host must load for it.
    library: Option<PathBuf>,
    /// An empty list stands for the host's CPU backend.
    pub devices: Vec<Listed>,
    /// The value of `GYRE_DEVICES`, on gyre's side.
    offered: Option<String>,
}

impl Side {
    pub fn gyre(llama: &Llama, plugin: PathBuf, names: &[String]) -> Result<Self> {
        let side = Self { library: Some(plugin), devices: Vec::new(), offered: Some(names.join(",")) };
        let printed = side.listing(llama)?;
        let Ok(devices) = pick(&listed(&printed), names) else {
            let (host, said) = (llama.bench.name(), process::explanation(printed.lines()).join(" / "));
            bail!(
                "the host does not offer {}; `gyre doctor {host}` has the fix. It said: {said}",
                names.join(", ")
            );
        };
        Ok(Self { devices, ..side })
    }

    /// The devices in `names`. By default, as many as `gyre` has of the backend in `library`, or else of the
    /// host's first GPU backend; but the host's CPU backend if it has no other, or if gyre runs on the CPU.
    pub fn peer(llama: &Llama, library: Option<&Path>, names: &[String], gyre: &Side) -> Result<Self> {
        let mut side = Self { library: None, devices: Vec::new(), offered: None };
        let mut found = listed(&side.listing(llama)?);
        if let Some(library) = library {
            ensure!(library.is_file(), "cannot find {}", library.display());
            side.library = Some(absolute(library)?);
            let printed = side.listing(llama)?;
            let mut with_it = listed(&printed);
            // The host may have found the same library by itself, which then adds nothing.
            let path = absolute(library)?.display().to_string();
            let is_loaded = printed.lines().any(|line| line.contains(" loaded ") && line.ends_with(&path));
            let is_new = with_it.len() > found.len();
            if !is_new && (with_it.is_empty() || !is_loaded) {
                let said = process::explanation(printed.lines()).join(" / ");
                bail!("{} gives the host no device. It said: {said}", library.display());
            }
            if is_new && names.is_empty() {
                with_it.drain(..found.len());
            }
            found = with_it;
        }
        let backend = |device: &Listed| device.name.trim_end_matches(char::is_numeric).to_owned();
        side.devices = match names {
            [name] if name == "none" => Vec::new(),
            [] if library.is_none() && gyre.is_cpu() => Vec::new(),
            [] => {
                let alike = found.iter().filter(|device| backend(device) == backend(&found[0]));
                alike.take(gyre.devices.len()).cloned().collect()
            }
            _ => pick(&found, names)?,
        };
        Ok(side)
    }

    pub fn is_cpu(&self) -> bool {
        self.devices.iter().all(|device| device.name == "GYRE_CPU")
    }

    pub fn name(&self) -> String {
        if self.devices.is_empty() { "CPU".into() } else { self.names().join("/") }
    }

    fn names(&self) -> Vec<String> {
        self.devices.iter().map(|device| device.name.clone()).collect()
    }

    /// `tool` on this side's devices, with no other argument yet.
    pub fn command(&self, tool: &Host) -> Command {
        let names = if self.devices.is_empty() { vec!["none".into()] } else { self.names() };
        let mut command = self.loading(tool);
        command.args(tool.family.selection(&names));
        command
    }

    fn loading(&self, tool: &Host) -> Command {
        let mut command = tool.command(self.library.as_deref().unwrap_or("".as_ref()));
        if self.library.is_none() {
            command.env_remove("GGML_BACKEND_PATH");
        }
        // At this level, the plugin names each op that it leaves to the host.
        command.env("GYRE_LOG", "info").envs(self.offered.iter().map(|devices| ("GYRE_DEVICES", devices)));
        // A profile slows gyre. llama.cpp's variables are meant for a server, and may even name another model.
        for (name, _) in env::vars_os() {
            if name == "GYRE_PROFILE" || name.to_string_lossy().starts_with("LLAMA_ARG_") {
                command.env_remove(name);
            }
        }
        command
    }

    fn listing(&self, llama: &Llama) -> Result<String> {
        llama.bench.ask(self.loading(&llama.bench), &["--list-devices"])
    }
}

/// The devices in what `--list-devices` printed, less the accelerators of the CPU backend, which hold no model.
fn listed(printed: &str) -> Vec<Listed> {
    let device = |line: &str| {
        let (name, rest) = line.strip_prefix("  ")?.split_once(": ")?;
        let description = rest.strip_suffix(" MiB free)")?.rsplit_once(" (")?.0;
        let is_accelerator = ["BLAS", "ZenDNN", "zDNN"].contains(&name);
        (!is_accelerator).then(|| Listed { name: name.into(), description: description.into() })
    };
    printed.lines().filter_map(device).collect()
}

fn pick(listed: &[Listed], names: &[String]) -> Result<Vec<Listed>> {
    let find = |name: &String| {
        listed.iter().find(|device| device.name.eq_ignore_ascii_case(name)).cloned().with_context(|| {
            let known: String = listed.iter().map(|device| format!("{}, ", device.name)).collect();
            format!("the host has no device {name}; the choices are: {known}none")
        })
    };
    names.iter().map(find).collect()
}
