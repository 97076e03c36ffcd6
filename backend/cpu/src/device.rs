//! The device `GYRE_CPU` and its options.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::available_parallelism;

use gyre_graph::{Buffer, Device, DeviceInfo, DeviceKind, Error, Memory, Plan, Queue};
use gyre_ops::{Refusal, Signature};

use crate::buffer::HostBuffer;
use crate::error::NAME;
use crate::ops::CpuPlan;
use crate::queue::CpuQueue;
use crate::simd::{Isa, IsaLevel, with_simd};
use crate::threads::{MAX_THREADS, new_rayon_pool};
use crate::{os, roofline};

/// How to set up a [`Cpu`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuOptions {
    /// The highest ISA level to use.
    pub isa_cap: Option<Isa>,
    /// Threads for queues that are not told otherwise. The default is as many as this process may run at once.
    pub threads: Option<usize>,
}

impl CpuOptions {
    /// The number of threads that these options give.
    #[doc(hidden)]
    pub fn thread_count(&self) -> usize {
        let threads = self.threads.and_then(NonZero::new).or_else(|| available_parallelism().ok());
        threads.map_or(1, NonZero::get).min(MAX_THREADS)
    }
}

/// The device that computes in host memory. Making one starts no thread.
#[derive(Debug)]
pub struct Cpu {
    info: DeviceInfo,
    level: IsaLevel,
    threads: usize,
    fuses: AtomicBool,
}

impl Cpu {
    /// Chooses the best ISA level that the processor and `options` allow.
    pub fn new(options: &CpuOptions) -> Cpu {
        let description =
            os::processor_name().unwrap_or_else(|| format!("{} processor", std::env::consts::ARCH));
        Cpu {
            info: DeviceInfo { name: NAME.into(), description, kind: DeviceKind::Cpu, pci_id: None },
            level: IsaLevel::best(options.isa_cap),
            threads: options.thread_count(),
            fuses: AtomicBool::new(true),
        }
    }

    /// Graphs that are planned from now on run node by node.
    #[doc(hidden)]
    pub fn stop_fusing(&self) {
        self.fuses.store(false, Ordering::Relaxed);
    }

    /// The ISA level in use.
    pub fn isa(&self) -> Isa {
        self.level.isa()
    }

    /// The threads of a queue that is not told otherwise.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Measures the peak rate of exact INT8 operations per second on the device's threads, from registers and with this
    /// ISA level's own instructions. A multiply-add counts as two. It takes about a second.
    ///
    /// The portable level has no instructions of its own, so its figure is a guide and not a bound.
    pub fn peak_int8_rate(&self) -> f64 {
        let pool = if self.threads > 1 { new_rayon_pool(self.threads).ok() } else { None };
        with_simd!(self.level, |simd| roofline::measure(simd, pool.as_ref()))
    }
}

impl Device for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        vec![("SIMD tier", self.isa().to_string()), ("threads", self.threads.to_string())]
    }

    fn memory(&self) -> Result<Memory, Error> {
        os::memory()
    }

    fn fuses(&self) -> bool {
        self.fuses.load(Ordering::Relaxed)
    }

    fn plan(&self, signature: &Signature) -> Result<Arc<dyn Plan>, Refusal> {
        Ok(Arc::new(CpuPlan::new(self.level, signature)?))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>, Error> {
        Ok(Arc::new(HostBuffer::allocate(bytes)?))
    }

    fn open_queue(&self) -> Result<Box<dyn Queue>, Error> {
        Ok(Box::new(CpuQueue::new(self.threads)))
    }
}
