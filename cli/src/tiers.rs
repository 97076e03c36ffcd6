//! The ISA levels and kernel choices of a device (`--tier`), each as a device of its own.

use std::sync::Arc;

use gyre::{CpuOptions, Device, DeviceKind, GpuOptions, Int8Preference, Isa, Settings};
use gyre_cpu::Cpu;
use gyre_gpu::arch::DeviceProps;

use crate::devices;

/// A device that is restricted to one ISA level or kernel choice.
pub struct Tier {
    /// Such as `avx2`, `wgmma` or `mma@sm_75`.
    pub name: String,
    pub device: Arc<dyn Device>,
}

/// Each ISA level of the CPU, or each INT8 kernel and other feature level of a card, best first.
pub fn tiers(device: &dyn Device, settings: &Settings) -> Vec<Tier> {
    if device.info().kind == DeviceKind::Cpu {
        let tier = |isa: Isa| Tier {
            name: isa.to_string(),
            device: Arc::new(Cpu::new(&CpuOptions { isa_cap: Some(isa), ..settings.cpu.clone() })),
        };
        return Isa::available().into_iter().rev().map(tier).collect();
    }
    use Int8Preference::{Auto, Blas, Dp4a, Tensor};
    let (mut seen, mut tiers) = (Vec::new(), Vec::new());
    // Asking for a kernel that the card lacks, and finding the cards again, would each warn.
    let level = log::max_level();
    log::set_max_level(level.min(log::LevelFilter::Error));
    for (int8_gemm, isa_cap) in [(Auto, None), (Tensor, None), (Blas, None), (Dp4a, None)]
        .into_iter()
        .chain([120, 86, 80, 75, 61].map(|it| (Auto, Some(it))))
    {
        let options = GpuOptions { int8_gemm, isa_cap, ..settings.gpu.clone() };
        let gpu = devices::reopen(&device.info().name, &options, settings);
        let Some(gpu) = gpu.filter(|gpu| gpu.info() == device.info()) else { continue };
        let props = DeviceProps { tuned: Default::default(), ..gpu.props().clone() };
        if !seen.contains(&props) {
            let held = isa_cap.map(|level| format!("@sm_{level}")).unwrap_or_default();
            tiers.push(Tier { name: format!("{}{held}", props.int8_route), device: gpu });
            seen.push(props);
        }
    }
    log::set_max_level(level);
    tiers
}
