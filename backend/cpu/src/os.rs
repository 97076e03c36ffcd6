//! What the operating system knows about the machine.

use std::fs;

use gyre_graph::{Error, Memory};

use crate::error::failure;

/// The value of the first `key: value` line with this key.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
}

pub(crate) fn processor_name() -> Option<String> {
    field(&fs::read_to_string("/proc/cpuinfo").ok()?, "model name").map(String::from)
}

pub(crate) fn memory() -> Result<Memory, Error> {
    const PATH: &str = "/proc/meminfo";
    let text = fs::read_to_string(PATH).map_err(|why| failure(format!("cannot read {PATH}: {why}")))?;
    let bytes = |key| {
        let kibibytes = field(&text, key).and_then(|value| value.strip_suffix(" kB")?.parse::<usize>().ok());
        kibibytes.map(|size| size.saturating_mul(1024)).ok_or_else(|| failure(format!("{PATH} has no {key}")))
    };
    Ok(Memory { free: bytes("MemAvailable")?, total: bytes("MemTotal")? })
}
