//! What a device must do: plan a node, hold memory and run steps.

mod step;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use gyre_ops::{DType, Refusal, Signature};

pub(crate) use self::step::overlap;
pub use self::step::{Operand, Step, check_range};
use crate::Error;

/// Every buffer starts at a multiple of this many bytes.
pub const BUFFER_ALIGNMENT: usize = 256;

/// Where a device keeps its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// In host memory.
    Cpu,
    /// In memory of its own.
    Gpu,
}

/// A device's identity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// `GYRE0`, `GYRE1`... or `GYRE_CPU`.
    pub name: String,
    /// The hardware's own name.
    pub description: String,
    /// Where it keeps its tensors.
    pub kind: DeviceKind,
    /// The PCI address as `domain:bus:device.function` in lower case, where there is one.
    pub pci_id: Option<String>,
}

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// What can still be allocated.
    pub free: usize,
    /// What is installed.
    pub total: usize,
}

/// Something that runs nodes.
pub trait Device: Any + Send + Sync {
    /// Who this is.
    fn info(&self) -> &DeviceInfo;

    /// Labelled facts for people, such as the instruction set and the INT8 kernel choice.
    fn details(&self) -> Vec<(&'static str, String)>;

    /// The memory as it stands now.
    fn memory(&self) -> Result<Memory, Error>;

    /// Whether it is a GPU that shares the processor's memory, and so is slower than a discrete GPU beside it.
    #[doc(hidden)]
    fn is_integrated(&self) -> bool {
        false
    }

    /// The planner, which is also the support check: whatever it accepts runs correctly with the plan it returns.
    ///
    /// Hosts ask about every node of every graph, so this neither compiles nor touches the hardware. The exception is
    /// the first plan that wants a kernel which an AMD card must check, unless the verdict is cached.
    fn plan(&self, signature: &Signature) -> Result<Arc<dyn Plan>, Refusal>;

    /// Whether nodes are fused before they run here. The planner is then asked about fused ops, and may refuse them.
    #[doc(hidden)]
    fn fuses(&self) -> bool {
        false
    }

    /// Allocates `bytes`, which may be zero. The contents are unspecified.
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>, Error>;

    /// Loads the kernels of `steps` before their first run, so that fusion can fall back if one fails to compile.
    #[doc(hidden)]
    fn load(&self, _steps: &[Step]) -> Result<(), Error> {
        Ok(())
    }

    /// Opens a queue with scratch memory of its own.
    #[doc(hidden)]
    fn open_queue(&self) -> Result<Box<dyn Queue>, Error>;

    /// Allocates host memory that the device's queues can [copy](Queue::copy) while the caller goes on.
    #[doc(hidden)]
    fn allocate_pinned(&self, _bytes: usize) -> Result<Arc<dyn Buffer>, Error> {
        Err(synchronous())
    }

    /// Makes an event, which counts as reached until it is [recorded](Queue::record).
    #[doc(hidden)]
    fn create_event(&self) -> Result<Box<dyn Event>, Error> {
        Err(synchronous())
    }
}

/// What a device says to a request for background work, if its queues finish everything before they return.
fn synchronous() -> Error {
    Error::Misuse("this device has no events, pinned memory or queued copies".into())
}

/// A point in a queue.
pub trait Event: Any + Send + Sync {
    /// Waits for all that the queue had started when this was last recorded.
    fn synchronize(&self) -> Result<(), Error>;
}

/// A device's way to run one signature. Only that device's queues can run it.
pub trait Plan: Any + Send + Sync {
    /// What this plan computes.
    fn signature(&self) -> &Signature;

    /// The kernels that it runs, for logs and reports.
    fn route(&self) -> String;

    /// The type to which it rounds values that the op computes in F32, as attention on tensor cores does.
    #[doc(hidden)]
    fn precision(&self) -> DType {
        DType::F32
    }

    /// Whether the simpler ops that compute the same would be faster on this device. No pass then makes the op.
    #[doc(hidden)]
    fn is_slower_than_its_parts(&self) -> bool {
        false
    }
}

/// A device's memory.
///
/// Whatever starts after a transfer has returned sees it complete. Transfers are not ordered against queued work: synchronize the
/// queue first. A range past the end is an [`Error::OutOfBounds`].
pub trait Buffer: Any + Send + Sync {
    /// The size in bytes.
    fn size(&self) -> usize;

    /// The first byte's address in the device's address space.
    fn address(&self) -> usize;

    /// Copies `data` to `offset`.
    fn write(&self, offset: usize, data: &[u8]) -> Result<(), Error>;

    /// Fills `data` from `offset`.
    fn read(&self, offset: usize, data: &mut [u8]) -> Result<(), Error>;

    /// Sets `bytes` bytes from `offset` to `value`.
    fn fill(&self, offset: usize, bytes: usize, value: u8) -> Result<(), Error>;
}

/// Waits for some steps, and gives the time that the device spent on each.
#[doc(hidden)]
pub type Timings = Box<dyn FnOnce() -> Result<Vec<Duration>, Error> + Send>;

/// Runs steps in order.
pub trait Queue: Send {
    /// Starts `steps`, and may return before they end. A failure leaves the queue usable.
    ///
    /// A plan or a buffer of another device is an [`Error::WrongDevice`].
    fn run(&mut self, steps: &[Step]) -> Result<(), Error>;

    /// As [`Self::run`], for a list that will come again as the same `Arc`. A GPU captures its launches as a graph
    /// the second time, and from then on launches that. The queue does not keep the list alive.
    fn replay(&mut self, steps: &Arc<[Step]>) -> Result<(), Error> {
        self.run(steps)
    }

    /// Waits for everything that was started.
    fn synchronize(&mut self) -> Result<(), Error>;

    /// Runs `steps` to their end, and returns the time that the device spent on them.
    fn time(&mut self, steps: &[Step]) -> Result<Duration, Error>;

    /// As [`Self::run`], timing each step. No step overlaps another.
    #[doc(hidden)]
    fn run_timed(&mut self, steps: &[Step]) -> Result<Timings, Error> {
        let times = steps.chunks(1).map(|step| self.time(step)).collect::<Result<Vec<_>, _>>()?;
        Ok(Box::new(|| Ok(times)))
    }

    /// Sets how many host threads may compute. A device that computes elsewhere ignores it.
    fn set_threads(&mut self, _threads: usize) {}

    /// Starts a copy within the device, or between it and pinned memory, in order with the queue's steps.
    ///
    /// `to` may also be on another card of the same vendor. A queue of that card must then wait for an event after
    /// the copy, before `to` is used or freed.
    fn copy(&mut self, _from: &Operand, _to: &Operand, _bytes: usize) -> Result<(), Error> {
        Err(synchronous())
    }

    /// Puts `event` after all that was started so far.
    fn record(&mut self, _event: &dyn Event) -> Result<(), Error> {
        Err(synchronous())
    }

    /// Holds later work back until `event`, as recorded now, is reached. The caller does not wait. The event may
    /// be of another card of the same vendor.
    fn wait(&mut self, _event: &dyn Event) -> Result<(), Error> {
        Err(synchronous())
    }
}
