//! Which devices there are.

use std::sync::Arc;

use gyre_cpu::Cpu;
use gyre_graph::Device;

use crate::Settings;

/// The devices that `settings` allow, best first: discrete GPUs, integrated GPUs and then the CPU, or in the order
/// that they are named. No GPU gets a context before it is used. A name that matches nothing gets a warning.
pub fn devices(settings: &Settings) -> Vec<Arc<dyn Device>> {
    if let Some(file) = &settings.profile {
        crate::profile::start(file);
    }
    let cpu = Cpu::new(&settings.cpu);
    if !settings.fusion {
        cpu.stop_fusing();
    }
    // Naming only the CPU leaves the GPU drivers unloaded.
    let only_cpu =
        settings.devices.as_ref().is_some_and(|names| names.iter().all(|name| *name == cpu.info().name));
    let mut all = if only_cpu { Vec::new() } else { gpus(settings) };
    if settings.devices.is_none() {
        all.sort_by_key(|gpu| gpu.is_integrated());
    }
    all.push(Arc::new(cpu));
    let Some(names) = &settings.devices else { return all };
    let find = |name: &String| {
        let found = all.iter().find(|device| device.info().name == *name).cloned();
        if found.is_none() {
            let known: Vec<&str> = all.iter().map(|device| device.info().name.as_str()).collect();
            log::warn!("GYRE_DEVICES names {name}, but this machine has only {}", known.join(", "));
        }
        found
    };
    names.iter().filter_map(find).collect()
}

fn gpus(settings: &Settings) -> Vec<Arc<dyn Device>> {
    let gpus = gyre_gpu::discover_partitioned(&settings.gpu, settings.devices_per_card);
    for gpu in &gpus {
        gpu.choose_amd_kernels(settings.amd_kernels);
        if !settings.fusion {
            gpu.stop_fusing();
        }
        if !settings.graphs {
            gpu.disable_graphs();
        }
        if settings.peer_access {
            gpu.map_peers();
        }
    }
    gpus.into_iter().map(|gpu| gpu as Arc<dyn Device>).collect()
}
