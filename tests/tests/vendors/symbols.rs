//! Our tables against the vendors' libraries. For the CUDA driver and cuBLASLt those are NVIDIA's link-time
//! stubs, which export what the real ones do.

use std::path::Path;

use gyre_gpu::arch::Target;
use gyre_gpu::arch::Vendor::{Amd, Nvidia};
use gyre_gpu::jit::compiler::Compiler;
use gyre_gpu::os::Library;
use gyre_gpu::vendor::blas::LtApi;
use gyre_gpu::vendor::driver::{CudaApi, DriverApi, EdgeApi, GraphApi, HipApi, HopperApi, ParameterApi};
use gyre_gpu::vendor::search::Search;
use gyre_gpu::{GpuOptions, discover};
use gyre_tests::tools;

fn find_compiler(prefix: &Path, target: &str) -> Result<String, String> {
    let target: Target = target.parse().unwrap();
    let found = Compiler::find(&target, &Search::new(target.vendor(), Some(&prefix.join("lib"))));
    found.map(|compiler| compiler.describe()).map_err(|error| error.to_string())
}

#[test]
fn cuda_has_every_function() {
    let Some(prefix) = tools::find("cuda-headers") else { return };
    let stubs = prefix.join("targets/x86_64-linux/lib/stubs");
    let driver = Library::open(&stubs.join("libcuda.so")).unwrap();
    DriverApi::load(&driver, Nvidia).unwrap();
    GraphApi::load(&driver, Nvidia).unwrap();
    EdgeApi::load(&driver, Nvidia).unwrap();
    CudaApi::load(&driver, Nvidia).unwrap();
    HopperApi::load(&driver, Nvidia).unwrap();
    ParameterApi::load(&driver, Nvidia).unwrap();
    LtApi::load(&Library::open(&stubs.join("libcublasLt.so")).unwrap(), Nvidia).unwrap();
    assert_eq!(LtApi::load(&driver, Nvidia).err().unwrap(), "it has no function cublasLtCreate");
}

#[test]
fn hip_has_every_function_and_starts_without_a_card() {
    let Some(prefix) = tools::find("rocm-6.3") else { return };
    let runtime = Library::open(&prefix.join("lib/libamdhip64.so.6")).unwrap();
    DriverApi::load(&runtime, Amd).unwrap();
    GraphApi::load(&runtime, Amd).unwrap();
    HipApi::load(&runtime, Amd).unwrap();

    if gyre_gpu::os::machine::Machine::default().best_gpu(Amd).is_some() {
        return tools::skip("this machine has an AMD card");
    }
    assert!(
        discover(&GpuOptions { library_dir: Some(prefix.join("lib")), ..GpuOptions::default() }).is_empty()
    );
}

#[test]
fn nvrtc_loads_and_declines_a_target_that_it_does_not_know() {
    let Some(prefix) = tools::find("cuda-12.9") else { return };
    assert!(find_compiler(&prefix, "sm_90a").unwrap().starts_with("NVRTC 12.9"));
    assert!(find_compiler(&prefix, "sm_999").unwrap_err().ends_with("it does not know sm_999"));
}

/// Compiling for gfx950 or gfx9999 would crash this hiprtc.
#[test]
fn hiprtc_loads_and_declines_a_target_that_it_does_not_know() {
    let Some(prefix) = tools::find("rocm-6.3") else { return };
    let rdna2 = (1030..=1036).map(|number| format!("gfx{number}"));
    for target in rdna2.chain(["gfx942:sramecc+:xnack-".into()]) {
        assert!(find_compiler(&prefix, &target).unwrap().starts_with("hiprtc"));
    }
    for target in ["gfx950", "gfx9999"] {
        assert!(find_compiler(&prefix, target).unwrap_err().ends_with(&format!("it does not know {target}")));
    }
}
