//! The vendors' real compilers and disassemblers.

#[path = "../../../ci/src/kernel_code.rs"]
pub mod kernel_code;

use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};

use elf::ElfBytes;
use elf::endian::LittleEndian;
use gyre_gpu::arch::{Target, Vendor};
use gyre_gpu::jit::Kernel;
use gyre_gpu::jit::bundle;
use gyre_gpu::jit::compiler::Compiler;
use gyre_gpu::jit::sources::Sources;
use gyre_gpu::ops::catalog;
use gyre_gpu::os::Library;
use gyre_gpu::vendor::search::Search;
use gyre_tests::tools;

use self::kernel_code::{Function, disassemble, listing, parse_nvidia, toolchain};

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
        let is_elf = |file: &PathBuf| fs::read(file).unwrap().starts_with(b"\x7fELF");
        if self.target.vendor() == Vendor::Nvidia && files.first().is_some_and(is_elf) {
            return Ok(self.disassemble_together(&files, kernels));
        }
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

    /// nvdisasm takes far longer to start than to list a kernel, and reads one file. So it gets the bare code of all
    /// the entries, end to end. The lines therefore have no encodings, and branches have no labels.
    fn disassemble_together(&self, cubins: &[PathBuf], kernels: &[Kernel]) -> Vec<Function> {
        let (mut code, mut ends, mut functions) = (Vec::new(), Vec::new(), Vec::new());
        for (cubin, kernel) in cubins.iter().zip(kernels) {
            let bytes = fs::read(cubin).unwrap();
            let elf = ElfBytes::<LittleEndian>::minimal_parse(&bytes).unwrap();
            let section = elf.section_header_by_name(&format!(".text.{}", kernel.entry())).unwrap().unwrap();
            code.extend_from_slice(elf.section_data(&section).unwrap().0);
            ends.push(code.len());
            let usage = listing(&self.folder, "cuobjdump", &["-res-usage"], cubin).unwrap();
            functions.push(parse_nvidia("", &usage).remove(&kernel.entry()).unwrap());
        }
        let file = cubins[0].with_file_name("code");
        fs::write(&file, code).unwrap();
        let architecture = self.target.to_string().replace("sm_", "SM");
        let printed = listing(&self.folder, "nvdisasm", &["--no-dataflow", "--binary", &architecture], &file);
        // A line is `/*address*/ instruction ;`.
        for line in printed.unwrap().lines().filter_map(|line| line.trim().strip_prefix("/*")) {
            let (address, instruction) = line.split_once("*/").unwrap();
            let address = usize::from_str_radix(address, 16).unwrap();
            functions[ends.partition_point(|&end| end <= address)].lines.push(instruction.trim().into());
        }
        assert!(functions.iter().all(|function| !function.lines.is_empty()), "nvdisasm left a kernel out");
        functions
    }

    /// The memory that a thread has for spills, and for arrays that did not fit in registers.
    pub fn stack_bytes(&self, function: &Function) -> u64 {
        match self.target.vendor() {
            Vendor::Nvidia => function.resources["STACK"] + function.resources["LOCAL"],
            Vendor::Amd => function.resources["private_segment_fixed_size"],
        }
    }
}

#[test]
#[ignore = "starts nvdisasm for each kernel"]
fn kernels_that_are_disassembled_together_keep_their_own_instructions() {
    let opcodes = |function: &Function| -> Vec<String> {
        let opcode = |line: &String| {
            line.split([' ', ';']).find(|word| word.starts_with(char::is_uppercase)).map(Into::into)
        };
        function.lines.iter().filter_map(opcode).collect()
    };
    for toolchain in ["sm_61", "sm_90a", "sm_120"].into_iter().filter_map(Toolchain::find) {
        let mut kernels = catalog(&toolchain.target);
        kernels.retain(|kernel| ["argmax", "attention_merge", "rope", "int8_wgmma"].contains(&kernel.file));
        let out = tempfile::tempdir().unwrap();
        let files = bundle::build(&toolchain.compiler, Sources::embedded(), &kernels, out.path()).unwrap();
        let together = toolchain.disassemble_together(&files, &kernels);
        for ((file, kernel), together) in files.iter().zip(&kernels).zip(together) {
            let alone = disassemble(&toolchain.folder, file).unwrap().remove(&kernel.entry()).unwrap();
            assert_eq!((opcodes(&together), together.resources), (opcodes(&alone), alone.resources));
        }
    }
}
