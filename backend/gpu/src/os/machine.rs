//! The GPUs that Linux lists on the PCI bus, whether or not their vendor's software is installed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::arch::Vendor;
use crate::os;

/// The kinds of GPU, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GpuKind {
    /// Part of the processor.
    Integrated,
    /// A card.
    Discrete,
}

/// A machine's PCI bus and device files.
pub struct Machine {
    /// The folder that holds `sys` and `dev`.
    pub root: PathBuf,
    /// Whether the library search covers the whole system, so that finding no runtime means that none is installed.
    pub is_searched: bool,
}

impl Default for Machine {
    fn default() -> Self {
        Self { root: "/".into(), is_searched: true }
    }
}

impl Machine {
    /// The best kind of GPU that `vendor` has on the bus.
    pub fn best_gpu(&self, vendor: Vendor) -> Option<GpuKind> {
        self.gpus(vendor).iter().map(|gpu| kind_of(gpu)).max()
    }

    /// Why this process cannot reach `vendor`'s GPUs on the bus. The runtimes then only say that there are none.
    pub(crate) fn access_error(&self, vendor: Vendor) -> Option<String> {
        let gpus = Some(self.gpus(vendor)).filter(|gpus| !gpus.is_empty())?;
        let refusal = |name: &Path| {
            let file = self.root.join("dev").join(name);
            let error = File::options().read(true).write(true).open(&file).err()?;
            Some(format!("{} cannot be opened: {error}", file.display()))
        };
        if vendor == Vendor::Nvidia {
            return refusal("nvidiactl".as_ref());
        }
        refusal("kfd".as_ref()).or_else(|| {
            // A container may be given only some of the cards.
            let nodes = gpus.iter().flat_map(|gpu| os::children(&gpu.join("drm"), "renderD"));
            let refusals = nodes.map(|node| refusal(&Path::new("dri").join(node.file_name()?)));
            refusals.collect::<Option<Vec<_>>>()?.pop()
        })
    }

    fn gpus(&self, vendor: Vendor) -> Vec<PathBuf> {
        const DISPLAY_AND_ACCELERATOR: [&str; 2] = ["0x03", "0x12"];
        let id = if vendor == Vendor::Amd { "0x1002" } else { "0x10de" };
        let mut devices = os::children(&self.root.join("sys/bus/pci/devices"), "");
        devices.retain(|device| {
            attribute(device, "vendor") == id
                && DISPLAY_AND_ACCELERATOR.iter().any(|class| attribute(device, "class").starts_with(class))
        });
        devices
    }
}

/// A Ryzen's GPU is one function of a PCI device whose other functions, such as the security processor, have the vendor
/// ID of AMD's CPUs. All of a discrete card's functions have the GPU vendor ID.
fn kind_of(gpu: &Path) -> GpuKind {
    const AMD_PROCESSORS: &str = "0x1022";
    let is_shared = (0..8)
        .any(|function| attribute(&gpu.with_extension(function.to_string()), "vendor") == AMD_PROCESSORS);
    if is_shared { GpuKind::Integrated } else { GpuKind::Discrete }
}

fn attribute(device: &Path, name: &str) -> String {
    fs::read_to_string(device.join(name)).unwrap_or_default().trim().to_owned()
}
