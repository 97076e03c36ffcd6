//! Which cards gyre accepts, and the INT8 route that each gets.

use gyre_gpu::{GpuOptions, Int8Preference};
use gyre_graph::Device;
use gyre_tests::sim::{Library, Simulator};

use crate::messages::{assert_one_warning, with_warnings};

const RDNA2: [&str; 7] = ["gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"];

pub fn preferring(int8_gemm: Int8Preference) -> GpuOptions {
    GpuOptions { int8_gemm, ..GpuOptions::default() }
}

fn route(simulator: &Simulator, preference: Int8Preference) -> String {
    let details = simulator.device(preferring(preference)).details();
    details.into_iter().find(|detail| detail.0 == "INT8 route").expect("the route is reported").1
}

#[test]
fn each_card_gets_its_tier() {
    for (card, with_blas, without_blas) in [
        ("sm_61", "dp4a", "dp4a"),
        ("sm_75", "mma", "mma"),
        ("sm_90", "wgmma", "wgmma"),
        ("sm_120", "mma", "mma"),
        ("gfx906:sramecc-:xnack-", "dp4a", "dp4a"),
        ("gfx942:sramecc+:xnack-", "blas (hipBLASLt)", "mma"),
        ("gfx1100", "blas (hipBLASLt)", "mma"),
        ("gfx1201", "blas (hipBLASLt)", "mma"),
    ] {
        assert_eq!(route(&Simulator::new(card), Int8Preference::Auto), with_blas, "{card}");
        assert_eq!(route(&Simulator::new(card).without_blas(), Int8Preference::Auto), without_blas, "{card}");
    }
}

#[test]
fn turing_cards_with_no_tensor_cores_are_told_from_the_others() {
    let small = "NVIDIA GeForce GTX 1630,GeForce GTX 1660 SUPER,NVIDIA GeForce GTX 1650 Ti with Max-Q Design,\
        NVIDIA GeForce MX450,NVIDIA GeForce MX550,NVIDIA T400 4GB,NVIDIA T400E,NVIDIA T500,NVIDIA T550 Laptop GPU,\
        NVIDIA T600,NVIDIA T1000 8GB,NVIDIA T1200 Laptop GPU,Quadro T2000 with Max-Q Design,NVIDIA CMP 30HX";
    let whole = "NVIDIA GeForce RTX 2060,NVIDIA TITAN RTX,Quadro RTX 4000,Tesla T4,NVIDIA T4G,GRID T4-16Q,\
        Tesla T10,Tesla T40 24GB,NVIDIA CMP 40HX";
    for (card, names, expected) in
        [("sm_75", small, "dp4a"), ("sm_75", whole, "mma"), ("sm_86", "NVIDIA GeForce MX570", "mma")]
    {
        for name in names.split(',') {
            assert_eq!(route(&Simulator::new(card).named(name), Int8Preference::Auto), expected, "{name}");
        }
    }
}

#[test]
fn rdna2_takes_rocblas_only_with_its_own_tensile_file_and_never_loads_hipblaslt() {
    for card in RDNA2 {
        for (simulator, expected) in [
            (Simulator::new(card), "blas (rocBLAS)"),
            (Simulator::new(card).without_tensile_file(), "dp4a"),
            (Simulator::new(card).without(Library::RocBlas), "dp4a"),
        ] {
            assert_eq!(route(&simulator, Int8Preference::Auto), expected, "{card}");
            assert_eq!(route(&simulator, Int8Preference::Blas), expected, "{card}");
            assert_eq!(route(&simulator, Int8Preference::Dp4a), "dp4a", "{card}");
            assert_eq!(simulator.count_calls("load hipBLASLt"), 0, "{card}");
        }
    }
    let control = Simulator::new("gfx1100");
    route(&control, Int8Preference::Auto);
    assert_eq!(control.count_calls("load hipBLASLt"), 1);
}

#[test]
fn a_route_that_is_not_there_gets_a_warning_and_the_automatic_one() {
    let simulator = Simulator::new("sm_61").without_blas();
    let (route, warnings) = with_warnings(|| route(&simulator, Int8Preference::Blas));
    assert_eq!(route, "dp4a");
    assert_one_warning(&warnings, &["blas INT8 route is not available", "libcublasLt"]);
}

#[test]
fn a_card_that_cannot_be_served_is_declined_with_its_reason() {
    let bundle = "gyre kernels build --arch";
    for (simulator, reason) in [
        (Simulator::new("gfx950"), &["does not know gfx950"][..]),
        (Simulator::new("gfx9999:xnack-"), &["does not know gfx9999"]),
        (Simulator::new("gfx10-3-generic"), &["gfx10-3-generic", "not a supported"]),
        (Simulator::new("sm_37"), &["sm_37", "not a supported"]),
        (Simulator::new("sm_86").without(Library::Compiler), &["libnvrtc", bundle]),
        (Simulator::new("gfx1030").without(Library::Compiler), &["libhiprtc", bundle]),
        (Simulator::new("gfx1030").without(Library::Comgr), &["libamd_comgr", bundle]),
    ] {
        let (devices, warnings) = with_warnings(|| simulator.devices(GpuOptions::default()));
        assert!(devices.is_empty(), "{reason:?}");
        assert_one_warning(&warnings, reason);
    }
}

#[test]
fn no_driver_or_no_card_is_quietly_no_gpu() {
    for card in ["sm_86", "gfx1030"] {
        for simulator in [Simulator::new(card).without(Library::Driver), Simulator::new(card).cards(0)] {
            let (devices, warnings) = with_warnings(|| simulator.devices(GpuOptions::default()));
            assert_eq!((devices.len(), warnings), (0, vec![]), "{card}");
        }
    }
}

#[test]
fn listing_cards_makes_no_context() {
    let simulator = Simulator::new("sm_86").cards(2).sm_count(84);
    let gpus = simulator.devices(GpuOptions::default());
    let identities: Vec<_> =
        gpus.iter().map(|gpu| (&*gpu.info().name, gpu.info().pci_id.as_deref())).collect();
    assert_eq!(identities, [("GYRE0", Some("0000:1a:00.0")), ("GYRE1", Some("0000:1b:00.0"))]);
    assert!(gpus[1].details().contains(&("multiprocessors", "84".into())));
    assert_eq!(simulator.count_calls("cuDevicePrimaryCtxRetain"), 0);
    gpus[1].memory().unwrap();
    assert_eq!(simulator.count_calls("cuDevicePrimaryCtxRetain"), 1);
}
