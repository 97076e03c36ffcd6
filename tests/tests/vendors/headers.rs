//! Our functions, constants and structures against the vendors' declarations.
//!
//! No package has rocBLAS's header, or the values of hipBLASLt's three attributes. See `docs/contributing/gpu-runtime.md`.
//!
//! This is a test program of its own: libclang loads the system's C++ library, which may be too old for ROCm.

mod bindings;

use std::fs;
use std::mem::offset_of;

use gyre_gpu::arch::Vendor;
use gyre_gpu::vendor::blas::{Heuristic, LT_CONSTANTS, LtApi};
use gyre_gpu::vendor::compiler::{ComgrApi, CompilerApi, NvrtcTargetApi};
use gyre_gpu::vendor::driver::{
    CONSTANTS, CudaApi, CudaKernelNode, DriverApi, Edge, EdgeApi, GraphApi, HipApi, HipKernelNode,
    HipProperties, HopperApi, LaunchAttribute, LaunchConfig, ParameterApi, TensorMap,
};
use gyre_tests::tools;

use crate::bindings::{Bindings, c_from_cython};

/// Each function of `vendor`, with the type that we call it through.
fn functions(vendor: Vendor) -> Vec<(&'static str, &'static str)> {
    let tables = [
        DriverApi::declarations(),
        GraphApi::declarations(),
        CudaApi::declarations(),
        HopperApi::declarations(),
        EdgeApi::declarations(),
        ParameterApi::declarations(),
        HipApi::declarations(),
        CompilerApi::declarations(),
        NvrtcTargetApi::declarations(),
        ComgrApi::declarations(),
        LtApi::declarations(),
    ];
    let declarations = tables.into_iter().flatten();
    declarations
        .filter_map(|it| Some((it.names.iter().find(|name| name.0 == vendor)?.1, it.signature)))
        .collect()
}

/// Checks every function, every constant but `unchecked`, and `facts`: C expressions with their values.
fn check(
    vendor: Vendor,
    source: &str,
    folders: &[std::path::PathBuf],
    facts: &[(&str, usize)],
    unchecked: &[&str],
) {
    let mut source = format!("#include <stddef.h>\n{source}\n");
    for (index, (expression, _)) in facts.iter().enumerate() {
        source += &format!("enum {{ FACT_{index} = {expression} }};\n");
    }
    let bindings = Bindings::of(&source, folders);

    let mut faults: Vec<_> =
        functions(vendor).into_iter().filter_map(|(name, ours)| bindings.check(name, ours).err()).collect();
    let constants = CONSTANTS.iter().chain(LT_CONSTANTS).flat_map(|constant| constant.0);
    let constants = constants.filter(|(of, name, _)| *of == vendor && !unchecked.contains(name));
    let values = constants.map(|&(_, name, ours)| (name, bindings.constant(name), i64::from(ours)));
    let facts = facts
        .iter()
        .enumerate()
        .map(|(index, &(fact, ours))| (fact, bindings.constant(&format!("FACT_{index}")), ours as i64));
    for (name, theirs, ours) in values.chain(facts) {
        if theirs != Some(ours) {
            faults.push(format!("{name} is {theirs:?}, and we have {ours}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn cuda_declarations_match_the_headers() {
    let Some(prefix) = tools::find("cuda-headers") else { return };
    let room = format!("sizeof(cublasLtMatmulHeuristicResult_t) <= {}", size_of::<Heuristic>());
    let facts = [
        ("sizeof(CUlaunchConfig)", size_of::<LaunchConfig>()),
        ("offsetof(CUlaunchConfig, gridDimX)", offset_of!(LaunchConfig, grid)),
        ("offsetof(CUlaunchConfig, blockDimX)", offset_of!(LaunchConfig, block)),
        ("offsetof(CUlaunchConfig, sharedMemBytes)", offset_of!(LaunchConfig, shared_bytes)),
        ("offsetof(CUlaunchConfig, hStream)", offset_of!(LaunchConfig, stream)),
        ("offsetof(CUlaunchConfig, attrs)", offset_of!(LaunchConfig, attributes)),
        ("offsetof(CUlaunchConfig, numAttrs)", offset_of!(LaunchConfig, attribute_count)),
        ("sizeof(CUlaunchAttribute)", size_of::<LaunchAttribute>()),
        ("_Alignof(CUlaunchAttribute)", align_of::<LaunchAttribute>()),
        ("offsetof(CUlaunchAttribute, id)", offset_of!(LaunchAttribute, id)),
        ("offsetof(CUlaunchAttribute, value.clusterDim.x)", offset_of!(LaunchAttribute, value)),
        (
            "offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed)",
            offset_of!(LaunchAttribute, value),
        ),
        ("sizeof(CUDA_KERNEL_NODE_PARAMS_v2)", size_of::<CudaKernelNode>()),
        ("offsetof(CUDA_KERNEL_NODE_PARAMS_v2, func)", offset_of!(CudaKernelNode, function)),
        ("offsetof(CUDA_KERNEL_NODE_PARAMS_v2, gridDimX)", offset_of!(CudaKernelNode, grid)),
        ("offsetof(CUDA_KERNEL_NODE_PARAMS_v2, blockDimX)", offset_of!(CudaKernelNode, block)),
        ("offsetof(CUDA_KERNEL_NODE_PARAMS_v2, sharedMemBytes)", offset_of!(CudaKernelNode, shared_bytes)),
        ("offsetof(CUDA_KERNEL_NODE_PARAMS_v2, kernelParams)", offset_of!(CudaKernelNode, parameters)),
        ("sizeof(CUgraphEdgeData)", size_of::<Edge>()),
        ("offsetof(CUgraphEdgeData, from_port)", offset_of!(Edge, from_port)),
        ("offsetof(CUgraphEdgeData, type)", offset_of!(Edge, kind)),
        ("CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC", Edge::PROGRAMMATIC.from_port.into()),
        ("CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC", Edge::PROGRAMMATIC.kind.into()),
        ("sizeof(CUtensorMap)", size_of::<TensorMap>()),
        ("_Alignof(CUtensorMap)", align_of::<TensorMap>()),
        ("offsetof(cublasLtMatmulHeuristicResult_t, algo)", 0),
        (&room, 1),
    ];
    let source = "#include <cuda.h>\n#include <nvrtc.h>\n#include <cublasLt.h>";
    check(Vendor::Nvidia, source, &[prefix.join("targets/x86_64-linux/include")], &facts, &[]);
}

#[test]
fn hip_declarations_match_the_headers() {
    let found = ["hip-headers", "rocm-6.3", "hiprtc-bindings", "hipblas-bindings"].map(tools::find);
    let [Some(hip), Some(rocm), Some(hiprtc), Some(hipblas)] = found else { return };
    let mut source = String::from("#define __HIP_PLATFORM_AMD__\n");
    for header in
        ["hip/hip_runtime_api.h", "hip/library_types.h", "hipblas-common/hipblas-common.h", "amd_comgr.h"]
    {
        source += &format!("#include <{header}>\n");
    }
    let ours = functions(Vendor::Amd);
    for file in [hiprtc.join("bindings/cyhiprtc.pxd"), hipblas.join("bindings/cyhipblaslt.pxd")] {
        let declarations = fs::read_to_string(file).unwrap();
        source += &c_from_cython(&declarations, |function| ours.iter().any(|(name, _)| *name == function));
    }
    let room = format!("sizeof(hipDeviceProp_tR0600) <= {}", size_of::<HipProperties>());
    let facts = [
        ("offsetof(hipDeviceProp_tR0600, gcnArchName)", offset_of!(HipProperties, architecture)),
        ("sizeof(hipKernelNodeParams)", size_of::<HipKernelNode>()),
        ("offsetof(hipKernelNodeParams, func)", offset_of!(HipKernelNode, function)),
        ("offsetof(hipKernelNodeParams, gridDim)", offset_of!(HipKernelNode, grid)),
        ("offsetof(hipKernelNodeParams, blockDim)", offset_of!(HipKernelNode, block)),
        ("offsetof(hipKernelNodeParams, sharedMemBytes)", offset_of!(HipKernelNode, shared_bytes)),
        ("offsetof(hipKernelNodeParams, kernelParams)", offset_of!(HipKernelNode, parameters)),
        ("_Alignof(hipDeviceProp_tR0600)", align_of::<HipProperties>()),
        (&room, 1),
    ];
    let unchecked = [
        "HIPBLASLT_MATMUL_DESC_TRANSA",
        "HIPBLASLT_MATMUL_DESC_TRANSB",
        "HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES",
    ];
    check(Vendor::Amd, &source, &[hip.join("include"), rocm.join("include/amd_comgr")], &facts, &unchecked);
}
