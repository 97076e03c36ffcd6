//! What `gyre doctor` takes for a fault, given a machine's PCI bus and device files.

use std::fs;

use gyre_gpu::GpuOptions;
use gyre_gpu::device::diagnostics::diagnose;
use gyre_gpu::os::machine::Machine;
use gyre_tests::sim::Simulator;

use crate::messages::{assert_one_warning, with_warnings};

/// A PCI function's address, vendor and class.
type Function = [&'static str; 3];

const GEFORCE: &[Function] = &[["0000:01:00.0", "0x10de", "0x030000"]];
const RADEON: &[Function] = &[["0000:03:00.0", "0x1002", "0x030000"], ["0000:03:00.1", "0x1002", "0x040300"]];
const RYZEN: &[Function] = &[["0000:0d:00.0", "0x1002", "0x030000"], ["0000:0d:00.2", "0x1022", "0x108000"]];

/// Each fault with its remedy, where the files `devices` can be opened.
fn faults(simulator: &Simulator, bus: &[&[Function]], devices: &[&str]) -> Vec<String> {
    let root = tempfile::tempdir().unwrap();
    for [address, vendor, class] in bus.concat() {
        let folder = root.path().join("sys/bus/pci/devices").join(address);
        fs::create_dir_all(folder.join("drm/renderD128")).unwrap();
        fs::write(folder.join("vendor"), format!("{vendor}\n")).unwrap();
        fs::write(folder.join("class"), format!("{class}\n")).unwrap();
    }
    fs::create_dir_all(root.path().join("dev/dri")).unwrap();
    devices.iter().for_each(|name| fs::write(root.path().join("dev").join(name), "").unwrap());
    let options =
        GpuOptions { library_dir: Some(simulator.library_dir().to_owned()), ..GpuOptions::default() };
    let findings = diagnose(&Machine { root: root.path().to_owned(), is_searched: true }, &options);
    let faults = findings.iter().filter(|finding| finding.is_fault);
    faults.map(|fault| format!("{}: {}", fault.state, fault.remedy.unwrap())).collect()
}

#[test]
fn a_device_file_that_cannot_be_opened_is_a_fault() {
    let hip = Simulator::new("gfx1100").cards(0);
    assert_one_warning(&faults(&hip, &[RADEON], &[]), &["/dev/kfd cannot be opened", "render"]);
    assert_one_warning(&faults(&hip, &[RADEON], &["kfd"]), &["/dev/dri/renderD128 cannot be opened"]);
    assert_eq!(faults(&hip, &[RADEON], &["kfd", "dri/renderD128"]), [""; 0], "the user has hidden the card");
    assert_eq!(faults(&hip, &[GEFORCE, &RADEON[1..]], &[]), [""; 0], "there is no AMD GPU");
    let cuda = Simulator::new("sm_86").cards(0);
    assert_one_warning(&faults(&cuda, &[GEFORCE], &[]), &["/dev/nvidiactl cannot be opened"]);
}

#[test]
fn an_integrated_gpu_needs_a_runtime_only_where_no_card_works() {
    let cuda = Simulator::new("sm_86");
    assert_eq!(faults(&cuda, &[GEFORCE, RYZEN], &[]), [""; 0]);
    let lacks_rocm = ["there is an AMD GPU", "install ROCm"];
    assert_one_warning(&faults(&cuda, &[GEFORCE, RYZEN, RADEON], &[]), &lacks_rocm);
    assert_one_warning(&faults(&Simulator::new("sm_86").cards(0), &[RYZEN], &[]), &lacks_rocm);
}

#[test]
fn an_integrated_gpu_needs_a_compiler_only_where_no_card_works() {
    let machine = |cards| Simulator::new("gfx1100").cards(cards).integrated("gfx1153");
    let warnings = |cards| with_warnings(|| machine(cards).devices(GpuOptions::default())).1;
    assert_eq!((faults(&machine(2), &[], &[]), warnings(2)), (vec![], vec![]));
    for complaints in [faults(&machine(1), &[], &[]), warnings(1)] {
        assert_one_warning(&complaints, &["does not know gfx1153"]);
    }
}
