//! A device that plans as a card would, and writes down its launches in place of running them.

use std::any::Any;
use std::fmt::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gyre::{Buffer, DType, Device, DeviceInfo, DeviceKind, Error, Memory, Plan, Refusal, Signature};
use gyre_gpu::arch::DeviceProps;
use gyre_gpu::jit::Kernel;
use gyre_gpu::ops::dispatch::{Dispatch, Element, Gemm, Geometry, TensorMap, TmaLayout};
use gyre_gpu::ops::{Addresses, Launcher, Neighbours, plan};
use gyre_graph::{Queue, Step};
use sha2::{Digest, Sha256};

const SCRATCH: u64 = 1 << 40;

/// What has run.
#[derive(Default)]
pub struct Record {
    /// A line for each step.
    pub text: String,
    /// The source of each generated kernel, once.
    pub generated: Vec<String>,
}

pub struct Recorder {
    info: DeviceInfo,
    profile: DeviceProps,
    allocations: AtomicUsize,
    pub record: Arc<Mutex<Record>>,
}

impl Recorder {
    pub fn new(profile: DeviceProps) -> Self {
        let info = DeviceInfo {
            name: "recorder".into(),
            description: String::new(),
            kind: DeviceKind::Gpu,
            pci_id: None,
        };
        Self { info, profile, allocations: AtomicUsize::new(0), record: Arc::default() }
    }
}

impl Device for Recorder {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn memory(&self) -> Result<Memory, Error> {
        Ok(Memory { free: usize::MAX, total: usize::MAX })
    }

    fn fuses(&self) -> bool {
        true
    }

    fn plan(&self, signature: &Signature) -> Result<Arc<dyn Plan>, Refusal> {
        Ok(Arc::new(Planned(signature.clone(), plan(&self.profile, signature)?)))
    }

    fn allocate(&self, size: usize) -> Result<Arc<dyn Buffer>, Error> {
        Ok(Arc::new(Unbacked { address: (2 + self.allocations.fetch_add(1, Ordering::Relaxed)) << 40, size }))
    }

    fn open_queue(&self) -> Result<Box<dyn Queue>, Error> {
        Ok(Box::new(Launches { record: self.record.clone(), sm_count: self.profile.sm_count }))
    }
}

struct Planned(Signature, Box<dyn Launcher>);

impl Plan for Planned {
    fn signature(&self) -> &Signature {
        &self.0
    }

    fn route(&self) -> String {
        self.1.route()
    }

    fn precision(&self) -> DType {
        self.1.precision()
    }

    fn is_slower_than_its_parts(&self) -> bool {
        self.1.is_slower_than_its_parts()
    }
}

/// Addresses with no memory behind them.
struct Unbacked {
    address: usize,
    size: usize,
}

impl Buffer for Unbacked {
    fn size(&self) -> usize {
        self.size
    }

    fn address(&self) -> usize {
        self.address
    }

    fn write(&self, _: usize, _: &[u8]) -> Result<(), Error> {
        Ok(())
    }

    fn read(&self, _: usize, _: &mut [u8]) -> Result<(), Error> {
        Ok(())
    }

    fn fill(&self, _: usize, _: usize, _: u8) -> Result<(), Error> {
        Ok(())
    }
}

struct Launches {
    record: Arc<Mutex<Record>>,
    sm_count: u32,
}

impl Launches {
    fn note(&self, text: &str) {
        self.record.lock().unwrap().text += text;
    }
}

fn short_hash(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))[..6].into()
}

impl Queue for Launches {
    fn run(&mut self, steps: &[Step]) -> Result<(), Error> {
        for step in steps {
            let Planned(signature, launcher) = (step.plan() as &dyn Any).downcast_ref().unwrap();
            let [inputs, outputs]: [Vec<_>; 2] =
                [step.inputs(), step.outputs()].map(|all| all.iter().map(|it| it.address() as u64).collect());
            let neighbours = Neighbours { is_hazard_free: true, next_weights: [SCRATCH / 2, 1 << 20] };
            let at = Addresses {
                inputs: &inputs,
                outputs: &outputs,
                scratch: SCRATCH,
                zeroed: SCRATCH / 4,
                neighbours,
            };
            self.note(&format!("{}:", signature.op().name()));
            launcher.launch(self, &at)?;
            match launcher.scratch_bytes() {
                0 => self.note("\n"),
                bytes => self.note(&format!(" scratch {bytes}\n")),
            }
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn time(&mut self, steps: &[Step]) -> Result<Duration, Error> {
        self.run(steps).map(|()| Duration::ZERO)
    }
}

impl Dispatch for Launches {
    fn launch_bytes(
        &mut self,
        kernel: &Kernel,
        geometry: Geometry,
        cluster: Option<[u32; 3]>,
        args: &[u8],
    ) -> Result<(), Error> {
        let Record { text, generated } = &mut *self.record.lock().unwrap();
        // A generated kernel's name ends in a hash that may change with the Rust release.
        let name = if kernel.text().is_some() { kernel.file.into() } else { kernel.name() };
        let new = kernel.text().map(str::to_owned).filter(|source| !generated.contains(source));
        generated.extend(new);
        let extents = |extents: [u32; 3]| extents.map(|it| it.to_string()).join("x").replace("x1x1", "");
        let Geometry { grid, block, shared_bytes } = geometry;
        let cluster = cluster.map(|it| format!("/{}", extents(it))).unwrap_or_default();
        write!(text, " {name}<{}{cluster},{block},{shared_bytes}>#{}", extents(grid), short_hash(args))
            .unwrap();
        Ok(())
    }

    fn encode_map(&mut self, layout: &TmaLayout<'_>) -> Result<TensorMap, Error> {
        let TmaLayout { address, extents, strides, box_extents, is_swizzled, has_wide_promotion } = layout;
        let digest = Sha256::digest(format!(
            "{address} {extents:?} {strides:?} {box_extents:?} {is_swizzled} {has_wide_promotion}"
        ));
        Ok(bytemuck::pod_read_unaligned(&digest.repeat(size_of::<TensorMap>() / digest.len())))
    }

    fn resident_clusters(&mut self, _: &Kernel, _: Geometry, size: u32) -> Result<u32, Error> {
        Ok(self.sm_count / size)
    }

    fn may_have_blas(&self, _: Element) -> bool {
        true
    }

    fn try_blas(&mut self, gemm: Gemm) -> Result<bool, Error> {
        self.note(&format!(" blas#{}", short_hash(bytemuck::bytes_of(&gemm.operands))));
        Ok(true)
    }
}
