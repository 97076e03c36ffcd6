//! Builds the stand-in libraries from `tests/sim`, once for all test processes.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use gyre_gpu::arch::Vendor;

/// The simulator leans on GCC's instrumentation, so no other compiler will do.
pub(super) const COMPILER: &str = "g++";
pub(super) const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/sim");

/// Each simulator has its own copy of this file, and so its own state.
pub(super) const CORE: &str = "core.so";

/// A vendor's library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// The CUDA driver or the HIP runtime.
    Driver,
    /// NVRTC or hiprtc.
    Compiler,
    /// AMD's code object manager, which lists the targets that hiprtc knows.
    Comgr,
    /// cuBLASLt or hipBLASLt.
    BlasLt,
    /// rocBLAS.
    RocBlas,
}

/// Each stand-in's source in `vendors/`, and the file name that it takes.
const STAND_INS: [(Vendor, Library, &str, &str); 8] = [
    (Vendor::Nvidia, Library::Driver, "cuda.cpp", "libcuda.so.1"),
    (Vendor::Nvidia, Library::Compiler, "nvrtc.cpp", "libnvrtc.so.12"),
    (Vendor::Nvidia, Library::BlasLt, "cublaslt.cpp", "libcublasLt.so.12"),
    (Vendor::Amd, Library::Driver, "hip.cpp", "libamdhip64.so.6"),
    (Vendor::Amd, Library::Compiler, "hiprtc.cpp", "libhiprtc.so.6"),
    (Vendor::Amd, Library::Comgr, "comgr.cpp", "libamd_comgr.so.2"),
    (Vendor::Amd, Library::BlasLt, "hipblaslt.cpp", "libhipblaslt.so.0"),
    (Vendor::Amd, Library::RocBlas, "rocblas.cpp", "librocblas.so.4"),
];

const OPTIONS: &str = "-std=c++17 -shared -fPIC -Wall -Wextra -fno-gnu-unique -fno-semantic-interposition \
                       -fcf-protection=none -Wl,-z,nodelete,-z,defs,-Bsymbolic";

/// `name` under cargo's target folder, which `cargo clean` empties.
pub(super) fn scratch(name: &str) -> PathBuf {
    let program = std::env::current_exe().expect("the test program has a path");
    let target = program.ancestors().nth(3).expect("tests run from target/PROFILE/deps");
    let folder = target.join("gpu-simulator").join(name);
    fs::create_dir_all(&folder).expect("the target folder is writable");
    folder
}

/// Puts `vendor`'s libraries in `folder`, but for `absent`.
pub(super) fn install(folder: &Path, vendor: Vendor, absent: &[Library]) {
    let copy = |built: PathBuf, name: &str| fs::copy(built, folder.join(name)).expect("a stand-in is copied");
    let core = build(CORE, |command| {
        // As one unit, which parses the standard headers once.
        for source in files("core").iter().filter(|path| path.extension().is_some_and(|end| end == "cpp")) {
            command.arg("-include").arg(source);
        }
        // Whatever links to the core then takes the copy that lies beside itself.
        command.args(["-O2", "-x", "c++", "/dev/null", &format!("-Wl,-soname,$ORIGIN/{CORE}")]);
    });
    copy(core.clone(), CORE);
    for (owner, library, source, name) in STAND_INS {
        if owner == vendor && !absent.contains(&library) {
            let source = Path::new(SOURCES).join("vendors").join(source);
            copy(build(name, |command| _ = command.arg(source).arg(&core)), name);
        }
    }
}

fn files(folder: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(SOURCES).join(folder)).expect("the simulator's sources exist");
    let mut paths: Vec<_> = entries.map(|entry| entry.expect("a folder entry").path()).collect();
    paths.sort();
    paths
}

fn build(name: &str, add_inputs: impl FnOnce(&mut Command)) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut hasher = DefaultHasher::new();
        OPTIONS.hash(&mut hasher);
        for path in [files("core"), files("vendors"), vec![Path::new(SOURCES).join("kernel/abi.h")]].concat()
        {
            fs::read(path).expect("a source is readable").hash(&mut hasher);
        }
        scratch(&format!("libraries-{:016x}", hasher.finish()))
    });
    let library = FOLDER.join(name);
    let lock = File::create(library.with_added_extension("lock")).expect("a lock file is created");
    lock.lock().expect("the lock is taken");
    if !library.exists() {
        let partial = library.with_added_extension("partial");
        let mut command = Command::new(COMPILER);
        add_inputs(command.args(OPTIONS.split_whitespace()).arg("-o").arg(&partial));
        let output = command.output().expect("the GPU simulator needs g++");
        assert!(
            output.status.success(),
            "{name} does not build:\n{}",
            String::from_utf8_lossy(&output.stderr)
        );
        fs::rename(partial, &library).expect("the library is published");
    }
    library
}

/// The command that compiles kernels. It uses fused multiply-add instructions where the CPU has them.
pub(super) fn kernel_compiler() -> String {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        return format!("{COMPILER} -mavx2 -mfma");
    }
    COMPILER.to_owned()
}
