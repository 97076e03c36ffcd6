//! Which devices there are.

use std::sync::Arc;

use gyre_cpu::Cpu;
use gyre_gpu::Gpu;
use gyre_graph::Device;

use crate::Settings;

/// The devices that `settings` allow, best first: discrete GPUs, integrated GPUs and then the CPU, or in the order
/// that they are named. No GPU gets a context before it is used.
pub fn devices(settings: &Settings) -> Vec<Arc<dyn Device>> {
    Hardware::find(settings).allowed(settings)
}

/// Every device under its own type, whatever [`Settings::devices`] names.
pub struct Hardware {
    /// `GYRE0`, `GYRE1`...
    pub gpus: Vec<Arc<Gpu>>,
    /// `GYRE_CPU`.
    pub cpu: Arc<Cpu>,
}

impl Hardware {
    /// Leaves the GPU drivers alone when the settings name the CPU alone.
    pub fn find(settings: &Settings) -> Self {
        if let Some(file) = &settings.profile {
            crate::profile::start(file);
        }
        let cpu = Arc::new(Cpu::new(&settings.cpu));
        let only_cpu =
            settings.devices.as_ref().is_some_and(|names| names.iter().all(|name| *name == cpu.info().name));
        let gpus = if only_cpu {
            Vec::new()
        } else {
            gyre_gpu::discover_divided(&settings.gpu, settings.devices_per_card)
        };
        if !settings.fusion {
            cpu.stop_fusing();
            gpus.iter().for_each(|gpu| gpu.stop_fusing());
        }
        if !settings.graphs {
            gpus.iter().for_each(|gpu| gpu.stop_recording_graphs());
        }
        if settings.peer_access {
            gpus.iter().for_each(|gpu| gpu.map_peers());
        }
        Self { gpus, cpu }
    }

    /// See [`devices`]. A name that matches nothing gets a warning.
    pub fn allowed(&self, settings: &Settings) -> Vec<Arc<dyn Device>> {
        let gpus = self.gpus.iter().map(|gpu| Arc::clone(gpu) as Arc<dyn Device>);
        let mut all: Vec<_> = gpus.chain([Arc::clone(&self.cpu) as Arc<dyn Device>]).collect();
        let Some(names) = &settings.devices else {
            all[..self.gpus.len()].sort_by_key(|gpu| gpu.is_integrated());
            return all;
        };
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
}
