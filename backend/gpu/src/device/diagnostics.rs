//! Diagnoses each vendor's driver, cards and libraries, and says how to fix what is missing.

use super::*;
use crate::device::discover::{Cause, DiscoveryError, open_card, start_driver};
use crate::os::machine::Machine;

/// The state of one driver, card or library.
#[derive(Clone, Debug)]
pub struct Finding {
    /// What was looked at.
    pub subject: String,
    /// What was found.
    pub state: String,
    /// What to do, if something is lacking.
    pub remedy: Option<&'static str>,
    /// Whether this keeps gyre off a GPU that it would otherwise use.
    pub is_fault: bool,
}

impl Finding {
    fn ok(subject: String, state: String) -> Self {
        Self { subject, state, remedy: None, is_fault: false }
    }

    fn missing(subject: String, state: String, remedy: &'static str, is_fault: bool) -> Self {
        Self { subject, state, remedy: Some(remedy), is_fault }
    }
}

struct Remedies {
    vendor: &'static str,
    driver: &'static str,
    access: &'static str,
    compiler: &'static str,
    blas: &'static str,
}

const NVIDIA: Remedies = Remedies {
    vendor: "NVIDIA",
    driver: "for an NVIDIA card, install a driver of CUDA 12 or later; a container must be given the card",
    access: "load the nvidia kernel module, and let this user read and write /dev/nvidia*; a container must be given the card",
    compiler: "install NVRTC (`pip install nvidia-cuda-nvrtc-cu12`, or a toolkit in CUDA_PATH), or name a bundle in GYRE_BUNDLE_DIR",
    blas: "`pip install nvidia-cublas-cu12`; until then prefill with float weights is slow, and GYRE_INT8_GEMM=blas has no effect",
};

const AMD: Remedies = Remedies {
    vendor: "AMD",
    driver: "for an AMD card, install ROCm 6 or 7, or name its folder in ROCM_PATH",
    access: "load the amdgpu kernel module, join the groups render and video, and log in again; a container must be given /dev/kfd and /dev/dri",
    compiler: "install a ROCm whose hiprtc and comgr know the card, or name a bundle in GYRE_BUNDLE_DIR",
    blas: "install ROCm's hipBLASLt (rocBLAS for RDNA2, either for RDNA3) with kernels for the card; until then INT8 GEMMs use gyre's own kernels, and prefill with float weights is slow",
};

impl Remedies {
    fn finding(&self, subject: String, error: &DiscoveryError, has_discrete: bool) -> Finding {
        let is_fault = error.matters(has_discrete);
        if error.affected_gpu.is_some() && !is_fault {
            let state =
                format!("{}; that GPU is an integrated one, which the discrete card outranks", error.reason);
            return Finding::ok(subject, state);
        }
        let remedy = match error.cause {
            Cause::Runtime => self.driver,
            Cause::Access => self.access,
            Cause::Card => "see docs/reference/hardware.md for the cards",
            Cause::Compiler => self.compiler,
        };
        Finding::missing(subject, error.reason.clone(), remedy, is_fault)
    }
}

/// Each vendor's driver, then each of its cards and that card's BLAS. This makes no context.
pub fn diagnose_host(options: &GpuOptions) -> Vec<Finding> {
    diagnose(&options.machine(), options)
}

/// The same, with the bus and the device files of `machine`.
pub fn diagnose(machine: &Machine, options: &GpuOptions) -> Vec<Finding> {
    let (mut outcomes, mut has_discrete) = (Vec::new(), false);
    for (vendor, remedies) in [(Vendor::Nvidia, &NVIDIA), (Vendor::Amd, &AMD)] {
        let subject = format!("{} driver", remedies.vendor);
        let (driver, cards) = match start_driver(vendor, options, machine) {
            Ok(started) => started,
            Err(error) => {
                outcomes.push(Err((subject, error, remedies)));
                continue;
            }
        };
        let file = os::file_of(driver.api.init as usize).unwrap_or_default();
        let state = format!("{} ({}), cards: {cards}", driver.describe(), file.display());
        outcomes.push(Ok(Finding::ok(subject, state)));
        for ordinal in 0..cards {
            let subject = format!("{} card {ordinal}", remedies.vendor);
            match open_card(&driver, ordinal, 1, |_| subject.clone(), options) {
                Ok(gpus) => {
                    has_discrete |= !gpus[0].is_integrated();
                    outcomes.extend(card(&gpus[0], remedies).map(Ok));
                }
                Err(error) => outcomes.push(Err((subject, error, remedies))),
            }
        }
    }
    let to_finding =
        |(subject, error, remedies): (_, _, &Remedies)| remedies.finding(subject, &error, has_discrete);
    outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(to_finding)).collect()
}

fn card(gpu: &Gpu, remedies: &Remedies) -> impl Iterator<Item = Finding> {
    let blas = gpu.card.target.caps().blas.first().copied().map(|library| match gpu.blas.find() {
        Ok(found) => Finding::ok(found.to_string(), "found".into()),
        Err(reason) => Finding::missing(library.to_string(), reason, remedies.blas, false),
    });
    let state = format!("{} ({})", gpu.info().description, gpu.card.target);
    [Finding::ok(gpu.info().name.clone(), state)].into_iter().chain(blas)
}
