//! Host memory as the source or destination of an asynchronous copy.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gyre_graph::{Buffer, check_range};

use super::*;
use crate::vendor::driver::HOST_ALLOC_PORTABLE;

/// The size of each allocation that gyre has pinned for a driver's cards, by its address. Hosts hand such memory back as
/// a bare pointer.
#[derive(Default)]
pub(crate) struct PinnedRanges(Mutex<BTreeMap<usize, usize>>);

impl PinnedRanges {
    fn sizes(&self) -> MutexGuard<'_, BTreeMap<usize, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn contains(&self, address: usize) -> bool {
        self.sizes().range(..=address).next_back().is_some_and(|(start, size)| address - start < *size)
    }
}

/// As with a card's memory, whoever holds the buffer orders its uses.
pub(crate) struct HostMemory {
    start: *mut u8,
    size: usize,
    /// None for borrowed memory.
    pinned_in: Option<Arc<Context>>,
    lock: Mutex<()>,
}

// SAFETY: the bytes belong to no thread.
unsafe impl Send for HostMemory {}
// SAFETY: the processor touches the bytes only under the lock, and makes no reference to them.
unsafe impl Sync for HostMemory {}

/// Presents memory that someone else owns as one end of a GPU queue's copy. Unless it is pinned, the queue may
/// finish the copy before it returns.
///
/// # Safety
///
/// The range stays valid for the access, and nothing else writes it, nor reads it while it is written, until
/// every transfer and every queued copy that uses it has ended.
pub unsafe fn borrow_host_memory(start: *mut u8, bytes: usize) -> Arc<dyn Buffer> {
    Arc::new(HostMemory { start, size: bytes, pinned_in: None, lock: Mutex::new(()) })
}

impl HostMemory {
    pub fn pin(context: &Arc<Context>, size: usize) -> Result<Self, Error> {
        let current = context.enter()?;
        let mut start = ptr::null_mut();
        let flags = context.constant(HOST_ALLOC_PORTABLE).cast_unsigned();
        // SAFETY: the pointer is to a live address. Hosts want an address even for no bytes.
        let status = unsafe { (current.api().allocate_pinned)(&mut start, size.max(1), flags) };
        context.check_allocation(status, "pinning", size, &format!("{}'s pinned pool", context.name))?;
        context.driver.pinned.sizes().insert(start.addr(), size);
        Ok(Self { start: start.cast(), size, pinned_in: Some(context.clone()), lock: Mutex::new(()) })
    }

    pub fn of(buffer: &dyn Buffer) -> Option<&Self> {
        (buffer as &dyn Any).downcast_ref()
    }

    /// The start of a checked range.
    pub fn at(&self, offset: usize, bytes: usize) -> Result<*mut c_void, Error> {
        check_range(offset, bytes, self.size).map(|()| self.start.wrapping_add(offset).cast())
    }

    fn touch(&self, offset: usize, bytes: usize, access: impl FnOnce(*mut u8)) -> Result<(), Error> {
        let (start, _held) = (self.at(offset, bytes)?, self.lock.lock());
        access(start.cast());
        Ok(())
    }
}

impl Buffer for HostMemory {
    fn size(&self) -> usize {
        self.size
    }

    fn address(&self) -> usize {
        self.start.expose_provenance()
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<(), Error> {
        // SAFETY: `touch` checks the range.
        self.touch(offset, data.len(), |to| unsafe { to.copy_from(data.as_ptr(), data.len()) })
    }

    fn read(&self, offset: usize, data: &mut [u8]) -> Result<(), Error> {
        // SAFETY: `touch` checks the range.
        self.touch(offset, data.len(), |from| unsafe { from.copy_to(data.as_mut_ptr(), data.len()) })
    }

    fn fill(&self, offset: usize, bytes: usize, value: u8) -> Result<(), Error> {
        // SAFETY: `touch` checks the range.
        self.touch(offset, bytes, |to| unsafe { to.write_bytes(value, bytes) })
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Some(context) = &self.pinned_in {
            context.driver.pinned.sizes().remove(&self.start.addr());
            // SAFETY: the memory is ours, and `release` waits for copies that may use it.
            context.release(|api| unsafe { (api.free_pinned)(self.start.cast()) });
        }
    }
}
