//! Finding the cards that gyre can run on.

use std::path::PathBuf;
use std::sync::Arc;

use gyre_graph::Device;
use log::Level;

use crate::arch::Vendor;
use crate::arch::route::Int8Preference;
use crate::device::Gpu;
use crate::jit::{Supplier, bundle};
use crate::os;
use crate::os::machine::{GpuKind, Machine};
use crate::runtime::driver::{Card, Driver};
use crate::vendor::search::NotFound;

/// How cards are found and run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuOptions {
    /// Which INT8 GEMM to use. One that the card or the libraries lack gives a warning and the automatic one.
    pub int8_gemm: Int8Preference,
    /// Holds NVIDIA kernels to the features of this level, such as 75, while compiling them for the real card.
    pub isa_cap: Option<u32>,
    /// Where compiled kernels are kept. The default is `gyre` in the user's cache folder.
    pub cache_dir: Option<PathBuf>,
    /// A folder made by `gyre kernels build`, whose kernels need no compiler. The default is the
    /// installation's own `share/gyre/kernels`.
    pub bundle_dir: Option<PathBuf>,
    /// The only folder to take the vendors' libraries from, the driver included.
    pub library_dir: Option<PathBuf>,
}

impl GpuOptions {
    pub(crate) fn machine(&self) -> Machine {
        Machine { is_searched: self.library_dir.is_none(), ..Machine::default() }
    }
}

/// Every usable card, NVIDIA's first, named `GYRE0`, `GYRE1`... A card that cannot be used gets one warning, unless
/// it is an integrated one beside a discrete card that works.
pub fn discover(options: &GpuOptions) -> Vec<Arc<Gpu>> {
    discover_divided(options, 1)
}

/// The same, with each card as so many devices in a row, which report equal shares of its memory.
pub fn discover_divided(options: &GpuOptions, shares: usize) -> Vec<Arc<Gpu>> {
    let (mut gpus, mut obstacles) = (Vec::new(), Vec::new());
    for vendor in [Vendor::Nvidia, Vendor::Amd] {
        let started = start_driver(vendor, options, &options.machine());
        let Ok((driver, cards)) = started.map_err(|obstacle| obstacles.push(obstacle)) else { continue };
        for ordinal in 0..cards {
            let first = gpus.len();
            match open_card(&driver, ordinal, shares, |share| format!("GYRE{}", first + share), options) {
                Ok(opened) => gpus.extend(opened.into_iter().map(Arc::new)),
                Err(obstacle) => {
                    let reason =
                        format!("card {ordinal} of {} is not used: {}", driver.describe(), obstacle.reason);
                    obstacles.push(Obstacle { reason, ..obstacle });
                }
            }
        }
    }
    let has_discrete = gpus.iter().any(|gpu| !gpu.is_integrated());
    for obstacle in obstacles {
        let level = match obstacle.loses {
            _ if obstacle.matters(has_discrete) => Level::Warn,
            Some(_) => Level::Info,
            None => Level::Debug,
        };
        let advice = match obstacle.cause {
            Cause::Runtime | Cause::Access if obstacle.loses.is_some() => "; `gyre doctor` gives the cure",
            _ => "",
        };
        log::log!(level, "{}{advice}", obstacle.reason);
    }
    gpus
}

/// What keeps gyre from a vendor's driver, or from one card.
pub(crate) struct Obstacle {
    pub reason: String,
    pub cause: Cause,
    /// The best GPU behind it, if there is any sign of one.
    pub loses: Option<GpuKind>,
}

#[derive(Clone, Copy)]
pub(crate) enum Cause {
    Runtime,
    Access,
    Card,
    Compiler,
}

impl Obstacle {
    /// Whether it costs a GPU that would be used, given whether a discrete card works.
    pub fn matters(&self, has_discrete: bool) -> bool {
        self.loses.is_some_and(|kind| kind == GpuKind::Discrete || !has_discrete)
    }
}

fn share_of(card: &Card, share: usize, shares: usize) -> Card {
    // Of two devices with one address, llama.cpp uses only the first.
    let pci_id = card.pci_id.as_ref().map(|id| if share == 0 { id.clone() } else { format!("{id}-{share}") });
    Card { pci_id, shares, ..card.clone() }
}

/// The driver, and how many cards it has.
pub(crate) fn start_driver(
    vendor: Vendor,
    options: &GpuOptions,
    machine: &Machine,
) -> Result<(Arc<Driver>, i32), Obstacle> {
    // Whoever installed a runtime has a card for it, even where the bus cannot be seen.
    let broken = |cause, reason| Obstacle {
        reason,
        cause,
        loses: machine.best_gpu(vendor).or(Some(GpuKind::Discrete)),
    };
    let driver = Driver::find(vendor, options.library_dir.as_deref()).map_err(|reason| match reason {
        NotFound::Unusable(_) => broken(Cause::Runtime, reason.to_string()),
        NotFound::Absent(_) => {
            // NVIDIA's library comes with its driver, but AMD's cards work as displays without HIP.
            let loses =
                (vendor == Vendor::Amd && machine.is_searched).then(|| machine.best_gpu(vendor)).flatten();
            let preface = if loses.is_some() { "there is an AMD GPU, but gyre " } else { "" };
            Obstacle { reason: format!("{preface}{reason}"), cause: Cause::Runtime, loses }
        }
    })?;
    let counted = driver.count_cards();
    let unused = |cause, reason| broken(cause, format!("{} is not used: {reason}", driver.describe()));
    if !matches!(counted, Ok(1..))
        && let Some(denial) = machine.denial(vendor)
    {
        return Err(unused(Cause::Access, denial));
    }
    let cards = counted.map_err(|reason| unused(Cause::Runtime, reason))?;
    Ok((Arc::new(driver), cards))
}

/// A card as `shares` devices, each named by its number among them.
pub(crate) fn open_card(
    driver: &Arc<Driver>,
    ordinal: i32,
    shares: usize,
    name: impl Fn(usize) -> String,
    options: &GpuOptions,
) -> Result<Vec<Gpu>, Obstacle> {
    let mut card = driver.card(ordinal).map_err(|reason| Obstacle {
        reason,
        cause: Cause::Card,
        loses: Some(GpuKind::Discrete),
    })?;
    card.target = card.target.capped(options.isa_cap);
    let loses = Some(if card.is_integrated { GpuKind::Integrated } else { GpuKind::Discrete });
    let cache_dir = options.cache_dir.clone().or_else(os::default_cache_folder);
    let bundle_dir = options.bundle_dir.clone().or_else(|| bundle::installed(&card.target));
    let open = |share| {
        let supplier = Supplier::new(&card.target, &driver.search, bundle_dir.as_deref(), cache_dir.clone())
            .map_err(|reason| Obstacle { reason, cause: Cause::Compiler, loses })?;
        Ok(Gpu::new(name(share), driver.clone(), share_of(&card, share, shares), supplier, options))
    };
    (0..shares).map(open).collect()
}
