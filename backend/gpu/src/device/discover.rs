//! Finding the cards that gyre can run on.

use std::path::PathBuf;

use log::Level;

use super::*;
use crate::jit::bundle;
use crate::os::machine::{GpuKind, Machine};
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
    discover_partitioned(options, 1)
}

/// The same, but divides each card into consecutive devices, which report equal parts of its memory.
pub fn discover_partitioned(options: &GpuOptions, partitions: usize) -> Vec<Arc<Gpu>> {
    let (mut gpus, mut errors) = (Vec::new(), Vec::new());
    for vendor in [Vendor::Nvidia, Vendor::Amd] {
        let started = start_driver(vendor, options, &options.machine());
        let Ok((driver, cards)) = started.map_err(|error| errors.push(error)) else { continue };
        for ordinal in 0..cards {
            let first = gpus.len();
            match open_card(&driver, ordinal, partitions, |index| format!("GYRE{}", first + index), options) {
                Ok(opened) => gpus.extend(opened.into_iter().map(Arc::new)),
                Err(error) => {
                    let reason =
                        format!("card {ordinal} of {} is not used: {}", driver.describe(), error.reason);
                    errors.push(DiscoveryError { reason, ..error });
                }
            }
        }
    }
    let has_discrete = gpus.iter().any(|gpu| !gpu.is_integrated());
    for error in errors {
        let level = match error.affected_gpu {
            _ if error.matters(has_discrete) => Level::Warn,
            Some(_) => Level::Info,
            None => Level::Debug,
        };
        let advice = match error.cause {
            Cause::Runtime | Cause::Access if error.affected_gpu.is_some() => {
                "; `gyre doctor` says how to fix this"
            }
            _ => "",
        };
        log::log!(level, "{}{advice}", error.reason);
    }
    gpus
}

/// Why a vendor's driver, or one card, cannot be used.
pub(crate) struct DiscoveryError {
    pub reason: String,
    pub cause: Cause,
    /// The best GPU that this makes unusable, if there is any sign of one.
    pub affected_gpu: Option<GpuKind>,
}

#[derive(Clone, Copy)]
pub(crate) enum Cause {
    Runtime,
    Access,
    Card,
    Compiler,
}

impl DiscoveryError {
    /// Whether it affects a GPU that would be used, given whether a discrete card works.
    pub fn matters(&self, has_discrete: bool) -> bool {
        self.affected_gpu.is_some_and(|kind| kind == GpuKind::Discrete || !has_discrete)
    }
}

fn partition_of(card: &Card, index: usize, partitions: usize) -> Card {
    // Of two devices with one address, llama.cpp uses only the first.
    let pci_id = card.pci_id.as_ref().map(|id| if index == 0 { id.clone() } else { format!("{id}-{index}") });
    Card { pci_id, partitions, ..card.clone() }
}

/// The driver, and how many cards it has.
pub(crate) fn start_driver(
    vendor: Vendor,
    options: &GpuOptions,
    machine: &Machine,
) -> Result<(Arc<Driver>, i32), DiscoveryError> {
    // Whoever installed a runtime has a card for it, even where the bus cannot be seen.
    let broken = |cause, reason| DiscoveryError {
        reason,
        cause,
        affected_gpu: machine.best_gpu(vendor).or(Some(GpuKind::Discrete)),
    };
    let driver = Driver::find(vendor, options.library_dir.as_deref()).map_err(|reason| match reason {
        NotFound::Unusable(_) => broken(Cause::Runtime, reason.to_string()),
        NotFound::Absent(_) => {
            // NVIDIA's library comes with its driver, but AMD's cards work as displays without HIP.
            let affected_gpu =
                (vendor == Vendor::Amd && machine.is_searched).then(|| machine.best_gpu(vendor)).flatten();
            let preface = if affected_gpu.is_some() { "there is an AMD GPU, but gyre " } else { "" };
            DiscoveryError { reason: format!("{preface}{reason}"), cause: Cause::Runtime, affected_gpu }
        }
    })?;
    let counted = driver.count_cards();
    let unused = |cause, reason| broken(cause, format!("{} is not used: {reason}", driver.describe()));
    if !matches!(counted, Ok(1..))
        && let Some(access_error) = machine.access_error(vendor)
    {
        return Err(unused(Cause::Access, access_error));
    }
    let cards = counted.map_err(|reason| unused(Cause::Runtime, reason))?;
    Ok((Arc::new(driver), cards))
}

/// Opens a card as `partitions` devices, each named by its index among them.
pub(crate) fn open_card(
    driver: &Arc<Driver>,
    ordinal: i32,
    partitions: usize,
    name: impl Fn(usize) -> String,
    options: &GpuOptions,
) -> Result<Vec<Gpu>, DiscoveryError> {
    let mut card = driver.card(ordinal).map_err(|reason| DiscoveryError {
        reason,
        cause: Cause::Card,
        affected_gpu: Some(GpuKind::Discrete),
    })?;
    card.target = card.target.capped(options.isa_cap);
    let affected_gpu = Some(if card.is_integrated { GpuKind::Integrated } else { GpuKind::Discrete });
    let cache_dir = options.cache_dir.clone().or_else(os::default_cache_folder);
    let bundle_dir = options.bundle_dir.clone().or_else(|| bundle::installed(&card.target));
    let open = |index| {
        let jit = Jit::new(&card.target, &driver.search, bundle_dir.as_deref(), cache_dir.clone())
            .map_err(|reason| DiscoveryError { reason, cause: Cause::Compiler, affected_gpu })?;
        Ok(Gpu::new(name(index), driver.clone(), partition_of(&card, index, partitions), jit, options))
    };
    (0..partitions).map(open).collect()
}
