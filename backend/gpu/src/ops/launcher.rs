//! A plan, as the launches that compute it.

use gyre_graph::BUFFER_ALIGNMENT;

use super::limits::count;
use super::*;

/// Lanes that work together by shuffles. An AMD wavefront is one such warp or two.
pub(super) const WARP: u32 = 32;

/// One way to compute one signature.
pub trait Launcher: Send + Sync {
    /// The kernels that it runs, for logs and reports.
    fn route(&self) -> String {
        self.kernels().iter().map(Kernel::name).collect::<Vec<_>>().join(" + ")
    }

    /// Every kernel that it launches, but for a fallback that is loaded when it is first needed.
    fn kernels(&self) -> Vec<Kernel>;

    /// Other kernels that must pass their first-use check before it may run: a fallback, or those that the same weights
    /// need at other batch sizes.
    fn alternatives(&self) -> Vec<Kernel> {
        Vec::new()
    }

    /// The scratch memory that it needs.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// The memory that it needs to find filled with zeros, through which its CTAs signal to each other. It must leave it
    /// so.
    fn zeroed_bytes(&self) -> usize {
        0
    }

    /// The inputs that it reads under PDL, before the previous kernel ends, if they are
    /// [hazard-free](Neighbours::is_hazard_free). If they are not, its last kernel must call `pdl_wait` before
    /// `pdl_launch_dependents`.
    fn pdl_inputs(&self) -> &[usize] {
        &[]
    }

    /// As [`gyre_graph::Plan::precision`].
    fn precision(&self) -> DType {
        DType::F32
    }

    /// As [`gyre_graph::Plan::is_slower_than_its_parts`].
    fn is_slower_than_its_parts(&self) -> bool {
        false
    }

    /// The input that it reads whole and from the start, at the speed of the memory.
    fn streamed_input(&self) -> Option<usize> {
        None
    }

    /// Starts the work.
    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error>;
}

/// Where a launch's tensors are.
pub struct Addresses<'a> {
    /// In the signature's order.
    pub inputs: &'a [u64],
    /// Likewise.
    pub outputs: &'a [u64],
    /// At least [`Launcher::scratch_bytes`] bytes.
    pub scratch: u64,
    /// At least [`Launcher::zeroed_bytes`] bytes.
    pub zeroed: u64,
    /// What the steps around it allow.
    pub neighbours: Neighbours,
}

/// What the queue knows of the steps before and after a launch. The default suits any.
#[derive(Clone, Copy, Default)]
pub struct Neighbours {
    /// Whether no kernel that may still be running writes any of [`Launcher::pdl_inputs`].
    pub is_hazard_free: bool,
    /// The address and the bytes of the next [`Launcher::streamed_input`], which may be prefetched.
    pub next_weights: [u64; 2],
}

/// Lays the parts of a launcher's scratch one after another.
#[derive(Clone, Copy, Default)]
pub(super) struct Scratch {
    pub bytes: usize,
}

impl Scratch {
    /// Returns the part's offset.
    pub fn reserve(&mut self, bytes: usize) -> u64 {
        let offset = self.bytes;
        self.bytes += bytes.next_multiple_of(BUFFER_ALIGNMENT);
        offset as u64
    }
}

/// The address `bytes` after `base`.
pub(super) fn after(base: u64, bytes: usize) -> u64 {
    base + bytes as u64
}

pub(super) fn blocks(blocks: usize, threads: u32) -> Geometry {
    Geometry { grid: [count(blocks), 1, 1], block: threads, shared_bytes: 0 }
}
