//! A simulated GPU: stand-in vendor libraries that run gyre's kernels on the CPU. See `docs/contributing/simulator.md`.

mod card;
mod libraries;

use std::ffi::{c_long, c_uint};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once, OnceLock};

use card::Card;
use gyre_gpu::arch::Vendor;
use gyre_gpu::vendor::driver::CudaApi;
use gyre_gpu::{AmdKernels, Gpu, GpuOptions};
pub use libraries::Library;

/// How the simulated BLAS libraries behave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blas {
    /// As documented.
    Works,
    /// They find no algorithm for any shape.
    Refuses {
        /// How many GEMMs they compute first. One lets gyre's self-test pass.
        after: usize,
    },
    /// They offer an algorithm, and then refuse to run it.
    FailsAtLaunch {
        /// How many GEMMs they compute first.
        after: usize,
    },
    /// The last element of every GEMM is off by one.
    Miscalculates,
}

/// The order in which lanes, waves and blocks run. A correct kernel gives the same bits in both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneOrder {
    /// Lowest first.
    Forward,
    /// Highest first, but for the blocks of a kernel in which they await lower ones.
    Reverse,
}

/// One simulated machine, with a folder of libraries and a state of its own.
///
/// Whatever real libraries or hardware would not have survived is a *fault*: the call fails, and the cause is
/// printed and logged. Dropping a simulator with a fault that nobody [took](Self::take_faults) fails the test,
/// so a fallback cannot hide it. Devices stay usable after the drop.
#[derive(Debug)]
pub struct Simulator {
    card: Box<Card>,
    cards: usize,
    name: Option<&'static str>,
    integrated: Option<&'static str>,
    memory: usize,
    sm_count: usize,
    lane_order: LaneOrder,
    blas: Blas,
    absent: Vec<Library>,
    tensile_file: bool,
    graphs_fail: bool,
    foreign_capture: bool,
    hip_release: (u32, u32),
    is_lean: bool,
    planted: &'static str,
    amd_kernels: AmdKernels,
    folder: OnceLock<PathBuf>,
    faults_taken: AtomicUsize,
}

impl Simulator {
    /// One card with 1 GiB, four SMs and every library. `target` is as the driver reports it:
    /// `sm_86`, `gfx1030` or `gfx942:sramecc+:xnack-`.
    pub fn new(target: &str) -> Self {
        Self {
            card: Box::new(Card::new(target)),
            cards: 1,
            name: None,
            integrated: None,
            memory: 1 << 30,
            sm_count: 4,
            lane_order: LaneOrder::Forward,
            blas: Blas::Works,
            absent: Vec::new(),
            tensile_file: true,
            graphs_fail: false,
            foreign_capture: false,
            hip_release: (6, 4),
            is_lean: false,
            planted: "",
            amd_kernels: AmdKernels::Unchecked,
            folder: OnceLock::new(),
            faults_taken: AtomicUsize::new(0),
        }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        assert!(self.folder.get().is_none(), "a simulator cannot change once it is in use");
        change(&mut self);
        self
    }

    /// Sets how many identical cards there are.
    pub fn cards(self, cards: usize) -> Self {
        self.with(|this| this.cards = cards)
    }

    /// Sets the name that the driver gives each card.
    pub fn named(self, name: &'static str) -> Self {
        self.with(|this| this.name = Some(name))
    }

    /// Makes the first card an integrated GPU of this target. HIP lists one that differs from the other cards',
    /// but runs nothing on it.
    pub fn integrated(self, target: &'static str) -> Self {
        self.with(|this| this.integrated = Some(target))
    }

    /// Sets each card's memory.
    pub fn memory(self, bytes: usize) -> Self {
        self.with(|this| this.memory = bytes)
    }

    /// Sets the number of SMs that the driver reports.
    pub fn sm_count(self, count: usize) -> Self {
        self.with(|this| this.sm_count = count)
    }

    /// Sets the order of execution.
    pub fn lane_order(self, order: LaneOrder) -> Self {
        self.with(|this| this.lane_order = order)
    }

    /// Sets how the BLAS libraries behave.
    pub fn blas(self, behaviour: Blas) -> Self {
        self.with(|this| this.blas = behaviour)
    }

    /// Leaves a library out of the folder.
    pub fn without(self, library: Library) -> Self {
        self.with(|this| this.absent.push(library))
    }

    /// Leaves out every BLAS library.
    pub fn without_blas(self) -> Self {
        self.without(Library::BlasLt).without(Library::RocBlas)
    }

    /// Gives rocBLAS and hipBLASLt kernels for other cards, but not for this one.
    pub fn without_tensile_file(self) -> Self {
        self.with(|this| this.tensile_file = false)
    }

    /// Lets no graph be built.
    pub fn failing_graphs(self) -> Self {
        self.with(|this| this.graphs_fail = true)
    }

    /// Has another library capture a stream throughout, in the default mode. A call that would invalidate that capture is a fault.
    pub fn with_foreign_capture(self) -> Self {
        self.with(|this| this.foreign_capture = true)
    }

    /// Sets the release that HIP reports. The libraries keep the file names of ROCm 6.
    pub fn hip_release(self, major: u32, minor: u32) -> Self {
        self.with(|this| this.hip_release = (major, minor))
    }

    /// For a long run: logs no calls or launches, and fills only the first MiB of new memory with garbage.
    pub fn lean(self) -> Self {
        self.with(|this| this.is_lean = true)
    }

    /// Puts a preprocessor line before every kernel's source, to plant a mistake in it.
    pub fn planting(self, line: &'static str) -> Self {
        self.with(|this| this.planted = line)
    }

    /// Has an AMD card check its kernels at their first use, as a real one does. Otherwise it skips that, which saves
    /// time, and leaves a wrong kernel no fallback to hide behind.
    pub fn checking_kernels(self) -> Self {
        self.with(|this| this.amd_kernels = AmdKernels::Checked)
    }

    /// The folder of libraries. It lasts as long as this process.
    pub fn library_dir(&self) -> &Path {
        self.folder.get_or_init(|| {
            let folder = new_folder();
            libraries::install(&folder, self.card.vendor, &self.absent);
            fs::write(folder.join("settings"), self.settings()).expect("the settings are written");
            if self.card.vendor == Vendor::Amd {
                self.install_tensile_files(&folder.join("rocblas/library"));
                self.install_tensile_files(&folder.join("hipblaslt/library"));
            }
            folder
        })
    }

    /// A kernel cache that starts empty, and keeps simulated code out of the user's own.
    pub fn cache_dir(&self) -> PathBuf {
        self.library_dir().join("cache")
    }

    /// The cards that gyre accepts here. Unless `options` names a kernel cache, it is [`Self::cache_dir`].
    pub fn devices(&self, options: GpuOptions) -> Vec<Arc<Gpu>> {
        let gpus = gyre_gpu::discover(&GpuOptions {
            library_dir: Some(self.library_dir().to_owned()),
            cache_dir: Some(options.cache_dir.unwrap_or_else(|| self.cache_dir())),
            ..options
        });
        gpus.iter().for_each(|gpu| gpu.choose_amd_kernels(self.amd_kernels));
        gpus
    }

    /// The first of [`Self::devices`].
    pub fn device(&self, options: GpuOptions) -> Arc<Gpu> {
        let first = self.devices(options).into_iter().next();
        first.unwrap_or_else(|| panic!("gyre declined the simulated {}", self.card.target))
    }

    /// The variables that put a child process on this machine. It gets cards of its own, and shares the log.
    pub fn environment(&self) -> [(&'static str, PathBuf); 3] {
        [
            ("GYRE_GPU_LIBRARIES", self.library_dir().to_owned()),
            ("GYRE_CACHE_DIR", self.cache_dir()),
            ("GYRE_AMD_KERNELS", format!("{:?}", self.amd_kernels).into()),
        ]
    }

    /// The library functions called so far, in order.
    pub fn calls(&self) -> Vec<String> {
        self.log("call")
    }

    /// How many of [`Self::calls`] have `part` in their name.
    pub fn count_calls(&self, part: &str) -> usize {
        self.calls().iter().filter(|name| name.contains(part)).count()
    }

    /// The entry names of the kernels launched so far, in order.
    pub fn launches(&self) -> Vec<String> {
        self.log("launch").iter().filter_map(|line| line.split(' ').next()).map(str::to_owned).collect()
    }

    /// The size of each pinned allocation so far, in order.
    pub fn pinned_sizes(&self) -> Vec<usize> {
        self.log("pinned").iter().map(|bytes| bytes.parse().expect("a size is a number")).collect()
    }

    /// Runs `work` with one library call failing: the one after `calls` others that could have. Gives none if `work`
    /// made no more calls than that.
    pub fn with_failure<T>(&self, calls: usize, work: impl FnOnce() -> T) -> Option<T> {
        // SAFETY: this is its type in `core/support.cpp`.
        let fail_call: extern "C" fn(c_long) -> bool =
            unsafe { self.core().function("sim_fail_call") }.expect("the core has it");
        fail_call(calls as c_long);
        let result = work();
        (!fail_call(-1)).then_some(result)
    }

    /// The library functions that were made to fail, in order.
    pub fn injected(&self) -> Vec<String> {
        self.log("injected")
    }

    /// How many allocations, contexts, streams, events, modules, graphs, programs and BLAS objects this process has.
    pub fn live_objects(&self) -> c_long {
        // SAFETY: this is its type in `core/support.cpp`.
        let count: extern "C" fn() -> c_long =
            unsafe { self.core().function("sim_live_objects") }.expect("the core has it");
        count()
    }

    /// The flags of the first CUDA card's primary context, after a host has set them to `flags`, if any.
    pub fn context_flags(&self, flags: Option<c_uint>) -> c_uint {
        let driver = gyre_gpu::os::Library::open(&self.library_dir().join("libcuda.so.1"));
        let api = CudaApi::load(&driver.expect("the driver loads"), Vendor::Nvidia).expect("it is whole");
        let (mut found, mut is_active) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe {
            assert_eq!(flags.map_or(0, |flags| (api.context_set_flags)(0, flags)), 0);
            assert_eq!((api.context_state)(0, &mut found, &mut is_active), 0);
        }
        found
    }

    fn core(&self) -> gyre_gpu::os::Library {
        gyre_gpu::os::Library::open(&self.library_dir().join(libraries::CORE)).expect("the core loads")
    }

    /// The faults since this was last called.
    pub fn take_faults(&self) -> Vec<String> {
        let mut faults = self.log("fault");
        faults.split_off(self.faults_taken.swap(faults.len(), Ordering::Relaxed))
    }

    fn log(&self, kind: &str) -> Vec<String> {
        let Some(folder) = self.folder.get() else { return Vec::new() };
        let log = fs::read_to_string(folder.join("log")).unwrap_or_default();
        log.lines().filter_map(|line| line.strip_prefix(kind)?.strip_prefix(' ')).map(str::to_owned).collect()
    }

    fn settings(&self) -> String {
        let card = &self.card;
        let (algorithms_until, gemms_until) = match self.blas {
            Blas::Works | Blas::Miscalculates => (usize::MAX, usize::MAX),
            Blas::Refuses { after } => (after, after),
            Blas::FailsAtLaunch { after } => (usize::MAX, after),
        };
        let settings = [
            ("vendor", format!("{:?}", card.vendor)),
            ("target", card.target.clone()),
            ("processor", card.processor().to_owned()),
            ("name", self.name.map_or_else(|| format!("Simulated {}", card.processor()), str::to_owned)),
            ("integrated", self.integrated.unwrap_or_default().to_owned()),
            ("shared_per_block", card.shared_per_block.to_string()),
            ("shared_opt_in", card.shared_opt_in.to_string()),
            ("cards", self.cards.to_string()),
            ("memory", self.memory.to_string()),
            ("sm_count", self.sm_count.to_string()),
            ("lane_order", format!("{:?}", self.lane_order)),
            ("blas_algorithms_until", algorithms_until.to_string()),
            ("blas_gemms_until", gemms_until.to_string()),
            ("blas_error", u8::from(self.blas == Blas::Miscalculates).to_string()),
            ("graphs_fail", u8::from(self.graphs_fail).to_string()),
            ("foreign_capture", u8::from(self.foreign_capture).to_string()),
            ("hip_release", (100 * self.hip_release.0 + self.hip_release.1).to_string()),
            ("lean", u8::from(self.is_lean).to_string()),
            ("compiler", libraries::kernel_compiler()),
            ("planted", self.planted.to_owned()),
            ("sources", libraries::SOURCES.to_owned()),
            ("cache", libraries::scratch("kernels").display().to_string()),
        ];
        settings.map(|(key, value)| format!("{key}={value}\n")).concat()
    }

    fn install_tensile_files(&self, folder: &Path) {
        fs::create_dir_all(folder).expect("the Tensile folder is created");
        let own = self.card.processor();
        for processor in [own, "gfx906", "gfx90a", "gfx942", "gfx1030", "gfx1100"] {
            if processor != own || self.tensile_file {
                let file = folder.join(format!("TensileLibrary_lazy_{processor}.dat"));
                fs::write(file, processor).expect("a Tensile file is written");
            }
        }
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        let faults = self.take_faults();
        assert!(faults.is_empty() || std::thread::panicking(), "simulated faults:\n{}", faults.join("\n"));
    }
}

/// Loaded libraries cannot be unloaded and may outlive their `Simulator`, so a folder is removed only by a later
/// process, once its owner has ended.
fn new_folder() -> PathBuf {
    static SWEPT: Once = Once::new();
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let machines = libraries::scratch("machines");
    let own = std::process::id().to_string();
    SWEPT.call_once(|| {
        for entry in fs::read_dir(&machines).expect("the folder is listed").flatten() {
            if entry.file_name() == *own || !Path::new("/proc").join(entry.file_name()).exists() {
                // Another process may be sweeping too.
                _ = fs::remove_dir_all(entry.path());
            }
        }
    });
    let folder = machines.join(own).join(COUNT.fetch_add(1, Ordering::Relaxed).to_string());
    fs::create_dir_all(&folder).expect("the simulator's folder is created");
    folder
}
