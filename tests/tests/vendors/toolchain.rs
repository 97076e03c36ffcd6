//! The vendors' real compilers and disassemblers.

#[path = "../../../ci/src/kernel_code.rs"]
pub mod kernel_code;

use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};

use gyre_gpu::arch::{Target, Vendor};
use gyre_gpu::jit::Kernel;
use gyre_gpu::jit::bundle;
use gyre_gpu::jit::compiler::Compiler;
use gyre_gpu::jit::sources::Sources;
use gyre_gpu::os::Library;
use gyre_gpu::vendor::search::Search;
use gyre_tests::tools;

use self::kernel_code::{Function, disassemble, toolchain};

/// One target's compiler and disassembler.
pub struct Toolchain {
    folder: PathBuf,
    compiler: Compiler,
    pub target: Target,
}

impl Toolchain {
    pub fn find(target: &str) -> Option<Self> {
        Self::with_compiler(target, toolchain(target))
    }

    /// With the oldest NVRTC that the manual allows.
    pub fn oldest(target: &str) -> Option<Self> {
        // It would load the system's C++ library, which then serves the whole process and is too old for conda's HIP.
        Library::open(&tools::find("cuda-12.9")?.join("lib/libstdc++.so.6")).unwrap();
        Self::with_compiler(target, "nvrtc-12.0")
    }

    fn with_compiler(target: &str, tool: &str) -> Option<Self> {
        let (folder, target): (_, Target) = (tools::find(toolchain(target))?, target.parse().unwrap());
        let search = Search::new(target.vendor(), Some(&tools::find(tool)?.join("lib")));
        Some(Self { folder, compiler: Compiler::find_for_card(&target, &search).unwrap(), target })
    }

    /// The entry of each of `kernels`, or the compiler's message. PTX is given as its lines.
    pub fn compile(&self, sources: &Sources, kernels: &[Kernel]) -> Result<Vec<Function>, String> {
        let out = tempfile::tempdir().unwrap();
        let files =
            bundle::build(&self.compiler, sources, kernels, out.path()).map_err(|error| error.to_string())?;
        let entry = |file: &Path, kernel: &Kernel| {
            let code = fs::read(file).unwrap();
            if !code.starts_with(b"\x7fELF") {
                let ptx = CStr::from_bytes_with_nul(&code)
                    .expect("the driver wants a terminator")
                    .to_string_lossy();
                return Function { lines: ptx.lines().map(str::to_owned).collect(), ..Function::default() };
            }
            disassemble(&self.folder, file).unwrap().remove(&kernel.entry()).unwrap()
        };
        Ok(files.iter().zip(kernels).map(|(file, kernel)| entry(file, kernel)).collect())
    }

    /// The memory that a thread has for spills, and for arrays that did not fit in registers.
    pub fn stack_bytes(&self, function: &Function) -> u64 {
        match self.target.vendor() {
            Vendor::Nvidia => function.resources["STACK"] + function.resources["LOCAL"],
            Vendor::Amd => function.resources["private_segment_fixed_size"],
        }
    }
}
