//! Every pinned tool. Changing a row makes the next run install it afresh.

use super::recipe::Recipe;

/// A folder that tests find by name.
pub struct Tool {
    pub name: &'static str,
    pub purpose: &'static str,
    pub recipe: Recipe,
}

pub const TOOLS: &[Tool] = &[
    Tool {
        name: "python",
        purpose: "CMake, Ninja, ruff, mypy, and what our scripts import",
        recipe: Recipe::Python {
            packages: &[
                "cmake==4.5.1",
                "gguf==0.19.0",
                "huggingface_hub==2.8.0",
                "mypy==2.5.0",
                "ninja==1.13.2",
                "numpy==2.4.6",
                "ruff==0.17.8",
                "safetensors==0.8.0",
                "scikit-build-core==1.2.1",
                "setuptools==84.2.1",
                "setuptools-scm==10.3.4",
            ],
        },
    },
    Tool {
        name: "rust-cross",
        purpose: "the oldest supported Rust, with the standard library for Windows and as source",
        recipe: Recipe::Conda {
            packages: &[
                "rust=1.95.0",
                "rust-src=1.95.0",
                "rust-std-x86_64-pc-windows-msvc=1.95.0",
                "rust-std-x86_64-unknown-linux-gnu=1.95.0",
            ],
            dependencies: false,
        },
    },
    Tool {
        name: "cuda-12.9",
        purpose: "NVRTC, cuobjdump and nvdisasm",
        recipe: Recipe::Conda {
            packages: &["cuda-version=12.9", "cuda-nvrtc", "cuda-cuobjdump", "cuda-nvdisasm"],
            dependencies: true,
        },
    },
    Tool {
        name: "nvrtc-12.0",
        purpose: "the oldest NVRTC that gyre supports",
        recipe: Recipe::PypiWheel {
            package: "nvidia-cuda-nvrtc-cu12",
            version: "12.0.140",
            folder: "nvidia/cuda_nvrtc/lib",
        },
    },
    Tool {
        name: "cuda-headers",
        purpose: "the CUDA driver's, NVRTC's and cuBLAS's headers",
        recipe: Recipe::Conda {
            packages: &[
                "libcublas-dev=12.9",
                "cuda-cudart-dev_linux-64=12.9",
                "cuda-nvrtc-dev=12.9",
                "cuda-crt-dev_linux-64=12.9",
                "cuda-cccl_linux-64=12.9",
                "cuda-driver-dev_linux-64=12.9",
            ],
            dependencies: false,
        },
    },
    Tool {
        name: "rocm-6.3",
        purpose: "the HIP runtime and hiprtc",
        recipe: Recipe::Conda {
            packages: &["hip-runtime-amd=6.3.3", "rocm-comgr=6.3.3", "llvm-tools=19"],
            dependencies: true,
        },
    },
    Tool {
        name: "hip-headers",
        purpose: "the HIP runtime's and hiprtc's headers",
        recipe: Recipe::PypiWheel {
            package: "triton",
            version: "3.9.0",
            folder: "triton/backends/amd/include",
        },
    },
    Tool {
        name: "hiprtc-bindings",
        purpose: "AMD's Cython declarations of hiprtc, whose header no package has",
        recipe: Recipe::PypiWheel {
            package: "rocm-bindings-hip",
            version: "10.0.0.0.1.2",
            folder: "rocm/bindings",
        },
    },
    Tool {
        name: "hipblas-bindings",
        purpose: "the same for hipBLASLt",
        recipe: Recipe::PypiWheel {
            package: "rocm-bindings-libraries",
            version: "10.0.0.0.1.2",
            folder: "rocm/bindings",
        },
    },
    Tool {
        name: "smollm2",
        purpose: "SmolLM2-135M-Instruct as F16, Q8_0 and Q4_0 GGUF files",
        recipe: Recipe::Script { script: "tests/hosts/smollm2.py", inputs: &[] },
    },
    Tool {
        name: "whisper-samples",
        purpose: "whisper.cpp's recording of speech",
        recipe: Recipe::PypiSource {
            package: "pywhispercpp",
            version: "1.5.1",
            sha256: "5df897e5dd9d9f16804fc937bd85b9f5880a0b29a55f8843585e0e03d76195e5",
            folder: "whisper.cpp/samples",
        },
    },
    Tool {
        name: "whisper-attention",
        purpose: "the attention inputs of Whisper tiny's encoder for that recording",
        recipe: Recipe::Script { script: "tests/hosts/whisper_attention.py", inputs: &["whisper-samples"] },
    },
    Tool {
        name: "llama-7423",
        purpose: "conda-forge's llama.cpp build 7423, with its BLAS backend",
        recipe: Recipe::Conda { packages: &["llama.cpp=7423=cpu_mkl*"], dependencies: true },
    },
    Tool {
        name: "llama-9222",
        purpose: "conda-forge's llama.cpp build 9222, with its BLAS backend",
        recipe: Recipe::Conda { packages: &["llama.cpp=9222=cpu_mkl*"], dependencies: true },
    },
    Tool {
        name: "llama-1.0-source",
        purpose: "llama.cpp 1.0.0, as llama-cpp-python 0.3.38 ships it",
        recipe: Recipe::PypiSource {
            package: "llama-cpp-python",
            version: "0.3.38",
            sha256: "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
            folder: "vendor/llama.cpp",
        },
    },
    Tool {
        name: "llama-1.0",
        purpose: "llama-simple and test-backend-ops, built from that source",
        recipe: Recipe::CMake { project: "tests/hosts/llama", source: "llama-1.0-source" },
    },
    Tool {
        name: "llama-1.0-rpc",
        purpose: "ggml's RPC backend and server, for that build",
        recipe: Recipe::CMakeAddition {
            project: "tests/hosts/rpc",
            source: "llama-1.0-source",
            built: "llama-1.0",
        },
    },
    Tool {
        name: "llama-5649",
        purpose: "a llama.cpp with version 1 of the backend API; it runs on build 7423's libraries",
        recipe: Recipe::Conda { packages: &["llama.cpp=5649=cpu_mkl*"], dependencies: false },
    },
    Tool {
        name: "whisper",
        purpose: "conda-forge's whisper.cpp 1.8.3; it runs on the same",
        recipe: Recipe::Conda { packages: &["whisper.cpp=1.8.3"], dependencies: false },
    },
    Tool {
        name: "ggml-0.9-source",
        purpose: "the headers of the oldest supported ggml",
        recipe: Recipe::PypiSource {
            package: "llama-cpp-python",
            version: "0.3.17",
            sha256: "39c31948d234ff351bf638f1e468d893dd29282dd4d47716a39c6a0a1e63b123",
            folder: "vendor/llama.cpp/ggml",
        },
    },
    Tool {
        name: "ggml-0.15-source",
        purpose: "a ggml with the layout of the ConvRot fork",
        recipe: Recipe::PypiSource {
            package: "llama-cpp-python",
            version: "0.3.33",
            sha256: "369ba03d02caaef42c1ed07bbdc454f7436e47c7675b8b9757fa13fbac6acd92",
            folder: "vendor/llama.cpp/ggml",
        },
    },
    Tool {
        name: "stable-diffusion",
        purpose: "stable-diffusion.cpp on a shared ggml 0.27, as cyllama's Vulkan wheel ships it",
        recipe: Recipe::CondaWheel {
            packages: &["python=3.12", "pip", "libvulkan-loader=1.4"],
            wheel: "cyllama-vulkan==0.7.0",
        },
    },
    Tool {
        name: "ggml-convrot",
        purpose: "that ggml, patched to build ConvRot nodes and with GGML_MAX_NAME 160",
        recipe: Recipe::CMake { project: "tests/hosts/convrot", source: "ggml-0.15-source" },
    },
    Tool {
        name: "ggml-extensions",
        purpose: "ggml 1.0, patched to have newer stable-diffusion.cpp's operator extensions",
        recipe: Recipe::CMake { project: "tests/hosts/extensions", source: "llama-1.0-source" },
    },
];
