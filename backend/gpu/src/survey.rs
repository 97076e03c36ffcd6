//! What a machine has of each vendor's software, and the cure for what it lacks.

use std::sync::Arc;

use gyre_graph::Device;

use crate::discover::{GpuOptions, open};
use crate::driver::Driver;
use crate::os;
use crate::route::BlasLibrary;
use crate::target::Vendor;
use crate::vendor::search::NotFound;

/// How one driver, card or library stands.
#[derive(Clone, Debug)]
pub struct Finding {
    /// What was looked at.
    pub subject: String,
    /// What was found.
    pub state: String,
    /// What to do, if something is lacking.
    pub cure: Option<&'static str>,
    /// Whether the lack keeps gyre off a card.
    pub is_fault: bool,
}

impl Finding {
    fn fine(subject: String, state: String) -> Self {
        Self { subject, state, cure: None, is_fault: false }
    }

    fn lacking(subject: String, state: String, cure: &'static str, is_fault: bool) -> Self {
        Self { subject, state, cure: Some(cure), is_fault }
    }
}

struct Cures {
    vendor: &'static str,
    driver: &'static str,
    compiler: &'static str,
    blas: &'static str,
}

const NVIDIA: Cures = Cures {
    vendor: "NVIDIA",
    driver: "for an NVIDIA card, install a driver of CUDA 12 or later; a container must be given the card",
    compiler: "install NVRTC (`pip install nvidia-cuda-nvrtc-cu12`, or a toolkit in CUDA_PATH), or name a bundle in GYRE_BUNDLE_DIR",
    blas: "`pip install nvidia-cublas-cu12`; until then many rows by float weights are slow, and GYRE_INT8_GEMM=blas has no effect",
};

const AMD: Cures = Cures {
    vendor: "AMD",
    driver: "for an AMD card, install ROCm 6 or 7, or name its folder in ROCM_PATH",
    compiler: "install a ROCm whose hiprtc and comgr know the card, or name a bundle in GYRE_BUNDLE_DIR",
    blas: "install ROCm's hipBLASLt (rocBLAS for RDNA2, either for RDNA3) with kernels for the card; until then INT8 products use dp4a, and many rows by float weights are slow",
};

/// Each vendor's driver, then each of its cards and that card's BLAS. This makes no context.
pub fn survey(options: &GpuOptions) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (vendor, cures) in [(Vendor::Nvidia, NVIDIA), (Vendor::Amd, AMD)] {
        let subject = format!("{} driver", cures.vendor);
        match start(vendor, options) {
            Err((state, is_fault)) => findings.push(Finding::lacking(subject, state, cures.driver, is_fault)),
            Ok((driver, cards)) => {
                let file = os::file_of(driver.api.init as usize).unwrap_or_default();
                let state = format!("{} ({}), cards: {cards}", driver.describe(), file.display());
                findings.push(Finding::fine(subject, state));
                findings.extend((0..cards).flat_map(|ordinal| card(&driver, ordinal, options, &cures)));
            }
        }
    }
    findings
}

/// The driver and its number of cards; or why not, and whether that is a fault.
fn start(vendor: Vendor, options: &GpuOptions) -> Result<(Arc<Driver>, i32), (String, bool)> {
    let driver = Driver::find(vendor, options.library_dir.as_deref()).map_err(|reason| match reason {
        NotFound::Absent(_)
            if vendor == Vendor::Amd && options.library_dir.is_none() && os::has_amd_card() =>
        {
            (format!("there is an AMD GPU, but gyre {reason}"), true)
        }
        NotFound::Absent(_) => (reason.to_string(), false),
        NotFound::Unusable(_) => (reason.to_string(), true),
    })?;
    let cards = driver.count_cards().map_err(|reason| (format!("{}: {reason}", driver.describe()), true))?;
    Ok((Arc::new(driver), cards))
}

fn card(driver: &Arc<Driver>, ordinal: i32, options: &GpuOptions, cures: &Cures) -> Vec<Finding> {
    let subject = format!("{} card {ordinal}", cures.vendor);
    let target = match driver.card(ordinal) {
        Ok(card) => card.target,
        Err(reason) => {
            return vec![Finding::lacking(subject, reason, "see docs/hardware.md for the cards", true)];
        }
    };
    let gpu = match open(subject.clone(), driver, ordinal, options) {
        Ok(gpu) => gpu,
        Err(reason) => return vec![Finding::lacking(subject, reason, cures.compiler, true)],
    };
    let blas = BlasLibrary::of(&target).map(|library| match gpu.find_blas() {
        Ok(found) => Finding::fine(found.to_string(), "found".into()),
        Err(reason) => Finding::lacking(library.to_string(), reason, cures.blas, false),
    });
    let state = format!("{} ({target})", gpu.info().description);
    [Finding::fine(subject, state)].into_iter().chain(blas).collect()
}
