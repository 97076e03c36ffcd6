//! A card as a [`Device`].

pub mod check;
pub mod diagnostics;
pub(crate) mod discover;
mod hazards;
mod queue;
mod replay;
mod stream;
mod timing;
mod tuned;

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use gyre_graph::{
    Buffer, Device, DeviceInfo, DeviceKind, Error, Event, Memory, Plan, Queue, Step, check_range,
};
use gyre_ops::{Refusal, Signature};

pub use self::stream::GpuStream;
use crate::arch::route::{self, BlasLibrary, Choice, Int8Preference, Int8Route};
use crate::arch::tuned::Tuned;
use crate::arch::{DeviceProps, Target, Vendor};
use crate::blas::{Blas, Gemm, VendorGemm};
use crate::device::check::{AmdKernels, Checks};
use crate::device::discover::GpuOptions;
use crate::device::queue::{GpuPlan, GpuQueue};
use crate::device::tuned::Stored;
use crate::jit::Jit;
use crate::ops::Launcher;
use crate::runtime::context::Context;
use crate::runtime::driver::{Card, Driver};
use crate::runtime::event::GpuEvent;
use crate::runtime::functions::Functions;
use crate::runtime::host_memory::HostMemory;
use crate::runtime::memory::{Allocation, memory};
use crate::{ops, os};

/// An NVIDIA or AMD card. It has no context, and takes none of the card's memory, until it is used.
pub struct Gpu {
    info: DeviceInfo,
    card: Card,
    preference: Int8Preference,
    uses_graphs: AtomicBool,
    /// Computed at first use, since that may load a BLAS.
    props: OnceLock<DeviceProps>,
    /// For a plan whose kernels have not passed their first-use check.
    vector_props: OnceLock<DeviceProps>,
    checks: Checks,
    stored: OnceLock<Stored>,
    pub(crate) context: Arc<Context>,
    functions: Arc<Functions>,
    blas: Arc<Blas>,
    fuses: AtomicBool,
}

impl Gpu {
    pub(crate) fn new(name: String, driver: Arc<Driver>, card: Card, jit: Jit, options: &GpuOptions) -> Self {
        let context = Arc::new(Context::new(driver, name.clone(), &card));
        Self {
            info: DeviceInfo {
                name,
                description: card.description.clone(),
                kind: DeviceKind::Gpu,
                pci_id: card.pci_id.clone(),
            },
            preference: options.int8_gemm,
            fuses: AtomicBool::new(true),
            uses_graphs: AtomicBool::new(true),
            props: OnceLock::new(),
            vector_props: OnceLock::new(),
            checks: Checks::new(),
            stored: OnceLock::new(),
            functions: Arc::new(Functions::new(context.clone(), jit, card.target.shared_carveout())),
            blas: Arc::new(Blas::new(context.clone(), card.target.clone())),
            card,
            context,
        }
    }

    /// Graphs that are planned from now on run node by node.
    #[doc(hidden)]
    pub fn stop_fusing(&self) {
        self.fuses.store(false, Ordering::Relaxed);
    }

    /// Queues that are opened from now on use no CUDA or HIP graphs.
    #[doc(hidden)]
    pub fn disable_graphs(&self) {
        self.uses_graphs.store(false, Ordering::Relaxed);
    }

    /// Enables peer access for later copies to other cards, where the hardware supports it.
    #[doc(hidden)]
    pub fn map_peers(&self) {
        self.context.peers.is_enabled.store(true, Ordering::Relaxed);
    }

    /// Sets how many generated kernels may stay loaded.
    #[doc(hidden)]
    pub fn keep_generated_kernels(&self, limit: usize) {
        self.functions.max_generated.store(limit, Ordering::Relaxed);
    }

    /// What the planners know about this card.
    #[doc(hidden)]
    pub fn props(&self) -> &DeviceProps {
        self.props.get_or_init(|| {
            let (name, target) = (&self.info.name, self.target());
            let (props, (choice, why)) = (self.props_with(self.tuned()), self.choose_route(&target));
            let route = self.describe_route(props.int8_route);
            let why = why.map(|reason| format!(" ({reason})")).unwrap_or_default();
            if choice.as_asked {
                log::info!("{name}: INT8 GEMMs on {target} use {route}{why}");
            } else {
                let asked = format!("{:?}", self.preference).to_lowercase();
                log::warn!(
                    "{name}: the {asked} INT8 route is not available on {target}, so GEMMs use {route}{why}"
                );
            }
            props
        })
    }

    /// What they would know with these results of `gyre tune`.
    #[doc(hidden)]
    pub fn props_with(&self, tuned: Tuned) -> DeviceProps {
        self.props_of(self.target(), tuned)
    }

    fn target(&self) -> Target {
        let target = &self.card.target;
        if self.amd_kernels() == AmdKernels::Vector { target.with_vector_kernels() } else { target.clone() }
    }

    fn props_of(&self, target: Target, mut tuned: Tuned) -> DeviceProps {
        let (Choice { route, own_route, .. }, _) = self.choose_route(&target);
        // The kernel that beat the BLAS was not the vector kernel.
        tuned.int8_uses_blas.take_if(|_| target.caps().mma != self.card.target.caps().mma);
        DeviceProps {
            target,
            sm_count: self.card.sm_count,
            bytes_per_microsecond: self.card.bytes_per_microsecond,
            l2_bytes: self.card.l2_bytes,
            int8_route: if tuned.int8_uses_blas == Some(false) { own_route } else { route },
            own_route,
            tuned,
        }
    }

    /// With why there is no BLAS, if one was wanted.
    fn choose_route(&self, target: &Target) -> (Choice, Option<String>) {
        let choose = |found: Option<BlasLibrary>| route::choose(target, found.as_slice(), self.preference);
        let is_wanted = self.preference == Int8Preference::Blas
            || choose(target.caps().blas.first().copied()).route == Int8Route::Blas;
        let found = is_wanted.then(|| self.blas.find()).transpose();
        (choose(found.clone().unwrap_or_default()), found.err())
    }

    /// The planners' choice if its kernels may run, and otherwise the vector kernels.
    fn launcher(&self, signature: &Signature) -> Result<Box<dyn Launcher>, Refusal> {
        let launcher = ops::plan(self.props(), signature)?;
        if self.approves(&*launcher) {
            return Ok(launcher);
        }
        let vector = || self.props_of(self.card.target.with_vector_kernels(), self.tuned());
        ops::plan(self.vector_props.get_or_init(vector), signature)
    }

    fn describe_route(&self, route: Int8Route) -> String {
        match (route == Int8Route::Blas).then(|| self.blas.find()) {
            Some(Ok(library)) => format!("{route} ({library})"),
            _ => route.to_string(),
        }
    }

    /// A stream on which to launch and time any kernel.
    #[doc(hidden)]
    pub fn open_stream(&self) -> Result<GpuStream, Error> {
        GpuStream::open(self)
    }

    /// The mean time of one bare GEMM in the vendor's library, over `repeats` of them after a warm-up.
    ///
    /// The GEMMs cycle through `operands`, each of which is `[weights[N][K], activations[M][K], output[M][N]]`. The
    /// library picks its kernel, and the Lt libraries get 32 MiB of workspace.
    pub fn time_vendor_gemm(
        &self,
        kind: VendorGemm,
        m: usize,
        k: usize,
        n: usize,
        operands: &[[&dyn Buffer; 3]],
        repeats: u32,
    ) -> Result<Duration, Error> {
        if operands.is_empty() || repeats == 0 {
            return Err(Error::Misuse("timing a GEMM takes operands and at least one repeat".into()));
        }
        let shape = kind.shape(m, k, n);
        let mut gemms = Vec::new();
        for buffers in operands {
            for (&buffer, bytes) in buffers.iter().zip(shape.operand_bytes()) {
                check_range(0, bytes, Allocation::of(buffer, &self.context)?.size())?;
            }
            gemms.push(Gemm { shape, operands: buffers.map(|buffer| buffer.address() as u64) });
        }
        let run = |stream: &mut GpuStream, count: usize| {
            let mut gemms = gemms.iter().cycle().take(count);
            gemms.try_for_each(|&gemm| stream.blas(gemm)?.map_err(|reason| self.context.error(reason)))
        };
        let mut stream = self.open_stream()?;
        run(&mut stream, gemms.len().max(3))?;
        Ok(stream.time(|stream| run(stream, repeats as usize))? / repeats)
    }
}

impl Device for Gpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let target = &self.card.target;
        let mut architecture = target.to_string();
        if let Some(level) = target.held_level() {
            architecture += &format!(", held to sm_{level}");
        }
        if target.lacks_tensor_cores() {
            architecture += ", with no tensor cores";
        }
        if self.card.is_integrated {
            architecture += ", integrated";
        }
        let mut details = vec![
            ("architecture", architecture),
            ("multiprocessors", self.card.sm_count.to_string()),
            ("driver", self.context.driver.describe()),
            ("kernels from", self.functions.jit.describe()),
            ("INT8 route", self.describe_route(self.props().int8_route)),
            ("tuned", self.describe_tuned()),
        ];
        details.extend(self.describe_checks().map(|text| ("kernel checks", text)));
        let [ran, declined] = self.blas.gemm_counts.each_ref().map(|count| count.load(Ordering::Relaxed));
        if ran + declined > 0 {
            details.push(("BLAS GEMMs", format!("{ran} run, {declined} left to our kernels")));
        }
        details
    }

    fn memory(&self) -> Result<Memory, Error> {
        let Memory { mut free, total } = memory(&self.context)?;
        // CUDA counts the page cache as used, though the kernel gives it up. AMD's APUs have a pool of their own.
        if self.card.is_integrated && self.card.target.vendor() == Vendor::Nvidia {
            free = os::available_memory().map_or(free, |available| available.min(total));
        }
        Ok(Memory { free: free / self.card.partitions, total: total / self.card.partitions })
    }

    fn is_integrated(&self) -> bool {
        self.card.is_integrated
    }

    fn fuses(&self) -> bool {
        self.fuses.load(Ordering::Relaxed)
    }

    fn plan(&self, signature: &Signature) -> Result<Arc<dyn Plan>, Refusal> {
        if signature.pointwise().is_some() && !self.functions.jit.has_compiler() {
            return Err(Refusal::Layout { operand: "a generated kernel", required: "given a compiler" });
        }
        let launcher = (!signature.output().is_empty()).then(|| self.launcher(signature)).transpose()?;
        Ok(Arc::new(GpuPlan::new(self.context.clone(), signature.clone(), launcher)))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>, Error> {
        Ok(Arc::new(Allocation::new(&self.context, bytes)?))
    }

    fn load(&self, steps: &[Step]) -> Result<(), Error> {
        GpuPlan::load(steps, &self.context, &self.functions)
    }

    fn open_queue(&self) -> Result<Box<dyn Queue>, Error> {
        Ok(Box::new(GpuQueue::new(
            self.context.clone(),
            self.open_stream()?,
            self.uses_graphs.load(Ordering::Relaxed),
        )))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Arc<dyn Buffer>, Error> {
        Ok(Arc::new(HostMemory::pin(&self.context, bytes)?))
    }

    fn create_event(&self) -> Result<Box<dyn Event>, Error> {
        Ok(Box::new(GpuEvent::untimed(&self.context)?))
    }
}

/// Presents memory that someone else allocated on a card as a buffer of `device`, which must be a GPU.
///
/// # Safety
///
/// While the buffer lives, the range and the rest of its last 4-byte word are memory of that card: from `cudaMalloc`,
/// `hipMalloc` or the card's primary context. No other work on it is under way during a transfer or a run, unless
/// both only read.
pub unsafe fn borrow_device_memory(
    device: &dyn Device,
    address: usize,
    bytes: usize,
) -> Result<Arc<dyn Buffer>, Error> {
    let gpu = (device as &dyn Any).downcast_ref::<Gpu>();
    let gpu = gpu.ok_or_else(|| Error::Misuse(format!("{} is not a GPU", device.info().name)))?;
    check_range(address, bytes, usize::MAX)?;
    Ok(Arc::new(Allocation::borrowed(&gpu.context, address as u64, bytes)))
}
