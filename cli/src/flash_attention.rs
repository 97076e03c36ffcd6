//! stable-diffusion.cpp's `--flash-attn`, and the value that suits gyre.
//!
//! The default, `auto`, times two small graphs. gyre fuses attention that is written out too, so the host may see
//! no gain and choose `off`. It then reserves memory for every score.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;

use crate::host::Host;

const OPTION: &str = "--flash-attn";
/// These set the same value as the option does, and the last of the three wins.
const OLD_OPTIONS: [&str; 2] = ["--fa", "--diffusion-fa"];

/// The modules that the option takes, each with the names that `--backend` has for it. It refuses any other.
const MODULES: [(&str, &str); 6] = [
    ("diffusion", "diffusion model unet dit"),
    ("te", "te clip text textencoder textencoders conditioner cond llm t5 t5xxl"),
    ("clip_vision", "clipvision vision"),
    ("vae", "vae firststage autoencoder tae"),
    ("controlnet", "controlnet control"),
    ("audio_encoder", "audioencoder audio"),
];

/// Whether `host` has the option. One that lacks it refuses to start with it.
pub fn is_offered(host: &Host, plugin: &Path) -> Result<bool> {
    Ok(host.help(plugin)?.split([' ', ',', '\t', '\n']).any(|word| word == OPTION))
}

/// The host's arguments with flash attention on for gyre's devices, unless the user has made a choice of their own.
pub fn arguments(host: &Host) -> Option<Vec<OsString>> {
    let mut arguments = host.arguments.clone();
    let value = value_for(&host.own_choice().unwrap_or_default())?.into();
    match arguments.iter().rposition(|word| word == OPTION || OLD_OPTIONS.iter().any(|old| word == old)) {
        None => drop(arguments.splice(..0, [OPTION.into(), value])),
        Some(at) if arguments[at] == OPTION => *arguments.get_mut(at + 1).filter(|it| *it == "auto")? = value,
        Some(_) => return None,
    }
    Some(arguments)
}

/// `on` for the modules that `backend`, the value of `--backend`, may put on gyre, and `auto` for the others.
fn value_for(backend: &str) -> Option<String> {
    let backend = backend.to_ascii_lowercase();
    let entries = backend.split(',').filter(|entry| !entry.trim().is_empty());
    let entries: Vec<_> = entries
        .map(|entry| entry.split_once('=').unwrap_or(("all", entry)))
        .map(|(key, devices)| (key.trim().replace(['-', '_'], ""), may_be_ours(devices)))
        .collect();
    let last_for = |names: &str| {
        entries.iter().rfind(|(key, _)| names.split(' ').any(|name| name == key)).map(|&(_, is_ours)| is_ours)
    };
    let mode = |is_ours| if is_ours { "on" } else { "auto" };
    let default = last_for("all default *").unwrap_or(true);
    let exceptions = MODULES.iter().filter(|(_, names)| last_for(names) == Some(!default));
    let exceptions: String = exceptions.map(|(module, _)| format!(",{module}={}", mode(!default))).collect();
    (default || !exceptions.is_empty()).then(|| format!("{}{exceptions}", mode(default)))
}

/// Whether a list such as `cuda0&gyre0` names a device of ours, or leaves the choice to the host.
fn may_be_ours(devices: &str) -> bool {
    let mut names = devices.split('&').map(str::trim);
    names.any(|name| name.starts_with("gyre") || ["auto", "default", "gpu"].contains(&name))
}
