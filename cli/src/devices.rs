//! `gyre devices`: finding the devices and describing them, as other commands also do.

use std::sync::Arc;

use anyhow::{Result, ensure};
use gyre::{Device, Settings};

pub fn run(settings: &Settings) -> Result<()> {
    for device in find(settings)? {
        describe(&*device);
    }
    Ok(())
}

/// At least one device, best first.
pub fn find(settings: &Settings) -> Result<Vec<Arc<dyn Device>>> {
    let devices = gyre::devices(settings);
    ensure!(!devices.is_empty(), "GYRE_DEVICES names no device of this machine");
    Ok(devices)
}

/// The devices that are named, or else all of the best kind.
pub fn best(settings: &Settings) -> Result<Vec<Arc<dyn Device>>> {
    let mut devices = find(settings)?;
    if settings.devices.is_none() {
        let kind = |device: &dyn Device| (device.info().kind, device.is_integrated());
        let best = kind(&*devices[0]);
        devices.retain(|device| kind(&**device) == best);
    }
    Ok(devices)
}

pub fn describe(device: &dyn Device) {
    let info = device.info();
    let gibibytes = |bytes: usize| bytes as f64 / f64::from(1 << 30);
    let memory = match device.memory() {
        Ok(memory) => format!("{:.1} of {:.1} GiB free", gibibytes(memory.free), gibibytes(memory.total)),
        Err(error) => format!("unknown ({error})"),
    };
    println!("{}: {}", info.name, info.description);
    let address = info.pci_id.clone().map(|address| ("PCI address", address));
    device.details().into_iter().chain([("memory", memory)]).chain(address).for_each(print_detail);
}

pub fn print_detail((label, value): (&str, String)) {
    println!("  {label:<16} {value}");
}
