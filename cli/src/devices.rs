//! `gyre devices`: finding the devices and describing them, as other commands also do.

use std::any::Any;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use gyre::{Device, DeviceKind, GpuOptions, Settings};
use gyre_gpu::Gpu;
use serde_json::{Map, Value, json};

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON document instead of the list
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, settings: &Settings) -> Result<()> {
    let devices = find(settings)?;
    if args.json {
        let devices: Vec<_> = devices.iter().map(|device| as_json(&**device)).collect();
        output::json(&json!({ "version": env!("CARGO_PKG_VERSION"), "devices": devices }));
    } else {
        devices.iter().for_each(|device| describe(&**device));
    }
    Ok(())
}

fn as_json(device: &dyn Device) -> Value {
    let info = device.info();
    let memory = device.memory().inspect_err(|error| log::warn!("{error}")).ok();
    let details: Map<_, _> =
        device.details().into_iter().map(|(label, text)| (label.into(), text.into())).collect();
    json!({
        "name": info.name,
        "description": info.description,
        "kind": if info.kind == DeviceKind::Cpu { "cpu" } else { "gpu" },
        "integrated": device.is_integrated(),
        "pci_address": info.pci_id,
        "memory": memory.map(|memory| json!({ "free": memory.free, "total": memory.total })),
        "details": details,
    })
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

/// The best GPU, or the first that is named.
pub fn first_gpu(settings: &Settings) -> Result<Arc<Gpu>> {
    let as_gpu = |device: Arc<dyn Device>| (device as Arc<dyn Any + Send + Sync>).downcast().ok();
    find(settings)?.into_iter().find_map(as_gpu).context("there is no GPU")
}

/// The GPU called `name` again, with other options.
pub fn reopen(name: &str, options: &GpuOptions, settings: &Settings) -> Option<Arc<Gpu>> {
    let gpu = gyre_gpu::discover(options).into_iter().find(|gpu| gpu.info().name == name)?;
    gpu.choose_amd_kernels(settings.amd_kernels);
    Some(gpu)
}

/// Each device's name and description, on one line.
pub fn named(devices: &[Arc<dyn Device>]) -> String {
    let name = |device: &Arc<dyn Device>| format!("{} ({})", device.info().name, device.info().description);
    devices.iter().map(name).collect::<Vec<_>>().join(", ")
}

pub fn describe(device: &dyn Device) {
    println!("{}", heading(device));
    facts(device).into_iter().for_each(print_detail);
}

pub fn heading(device: &dyn Device) -> String {
    format!("{}: {}", device.info().name, device.info().description)
}

/// What is listed under a device's [`heading`].
pub fn facts(device: &dyn Device) -> Vec<(&'static str, String)> {
    let gibibytes = |bytes: usize| bytes as f64 / f64::from(1 << 30);
    let memory = match device.memory() {
        Ok(memory) => format!("{:.1} of {:.1} GiB free", gibibytes(memory.free), gibibytes(memory.total)),
        Err(error) => format!("unknown ({error})"),
    };
    let address = device.info().pci_id.clone().map(|address| ("PCI address", address));
    device.details().into_iter().chain([("memory", memory)]).chain(address).collect()
}

pub fn print_detail((label, value): (&str, String)) {
    println!("  {label:<16} {value}");
}
