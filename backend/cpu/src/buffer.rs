//! Host memory, owned or borrowed, and the locks that let queues share the owned buffers.

use std::any::Any;
use std::ptr::{self, NonNull};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use gyre_graph::{BUFFER_ALIGNMENT, Buffer, Error, Operand, Step, check_range};
use gyre_ops::{Signature, TensorDesc};

use crate::error::{out_of_memory, wrong_device};

pub(crate) struct HostBuffer {
    start: *mut u8,
    size: usize,
    /// None for borrowed memory, whose owner orders the accesses.
    owned: Option<Owned>,
}

struct Owned {
    allocation: NonNull<[u8]>,
    lock: RwLock<()>,
}

// SAFETY: the bytes belong to no thread.
unsafe impl Send for HostBuffer {}
// SAFETY: every access holds the lock, or is ordered by the caller of `borrow_memory`.
unsafe impl Sync for HostBuffer {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the box that `allocate` leaked, and the only buffer that uses it is being dropped.
        drop(unsafe { Box::from_raw(self.allocation.as_ptr()) });
    }
}

/// Presents memory that someone else owns as a buffer of the CPU device. It may have any alignment.
///
/// # Safety
///
/// Whenever a transfer or a step uses a range of the buffer, that range must be initialized and valid for the
/// access, and nothing else may write it, nor read it while it is written. Read-only memory will do for a
/// buffer that is only read.
pub unsafe fn borrow_memory(ptr: *mut u8, bytes: usize) -> Arc<dyn Buffer> {
    Arc::new(HostBuffer { start: ptr, size: bytes, owned: None })
}

impl HostBuffer {
    pub(crate) fn allocate(size: usize) -> Result<Self, Error> {
        // Aligning by hand keeps the allocator's untouched zero pages, which it gives up for a large alignment.
        let zeroed = bytemuck::try_zeroed_slice_box::<u8>(size.saturating_add(BUFFER_ALIGNMENT));
        let allocation = NonNull::from(Box::leak(zeroed.map_err(|()| out_of_memory(size))?));
        let start =
            allocation.cast::<u8>().as_ptr().map_addr(|address| address.next_multiple_of(BUFFER_ALIGNMENT));
        Ok(HostBuffer { start, size, owned: Some(Owned { allocation, lock: RwLock::new(()) }) })
    }

    fn of(operand: &Operand) -> Result<&Self, Error> {
        (&*operand.buffer as &dyn Any).downcast_ref().ok_or_else(wrong_device)
    }

    fn lock(&self, write: bool) -> Option<Guard<'_>> {
        // Bytes have no invariant for a panic to break.
        let lock = &self.owned.as_ref()?.lock;
        Some(match write {
            true => Guard::Write { _held: lock.write().unwrap_or_else(PoisonError::into_inner) },
            false => Guard::Read { _held: lock.read().unwrap_or_else(PoisonError::into_inner) },
        })
    }

    fn range(&self, offset: usize, bytes: usize) -> Result<*mut [u8], Error> {
        check_range(offset, bytes, self.size)?;
        // An empty buffer may have been borrowed from a null pointer, which no slice may hold.
        let start = if bytes == 0 { ptr::dangling_mut() } else { self.start.wrapping_add(offset) };
        Ok(ptr::slice_from_raw_parts_mut(start, bytes))
    }

    fn modify(&self, offset: usize, bytes: usize, change: impl FnOnce(&mut [u8])) -> Result<(), Error> {
        let (range, _guard) = (self.range(offset, bytes)?, self.lock(true));
        // SAFETY: the range is in bounds, and the lock or the owner keeps others out.
        change(unsafe { &mut *range });
        Ok(())
    }
}

impl Buffer for HostBuffer {
    fn size(&self) -> usize {
        self.size
    }

    fn address(&self) -> usize {
        self.start.expose_provenance()
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<(), Error> {
        self.modify(offset, data.len(), |bytes| bytes.copy_from_slice(data))
    }

    fn read(&self, offset: usize, data: &mut [u8]) -> Result<(), Error> {
        let (range, _guard) = (self.range(offset, data.len())?, self.lock(false));
        // SAFETY: the range is in bounds, and the lock or the owner keeps writers out.
        data.copy_from_slice(unsafe { &*range });
        Ok(())
    }

    fn fill(&self, offset: usize, bytes: usize, value: u8) -> Result<(), Error> {
        self.modify(offset, bytes, |bytes| bytes.fill(value))
    }
}

enum Guard<'a> {
    Read { _held: RwLockReadGuard<'a, ()> },
    Write { _held: RwLockWriteGuard<'a, ()> },
}

/// The locks on every buffer that some steps use.
pub(crate) struct Locks<'a> {
    _guards: Vec<Guard<'a>>,
}

impl<'a> Locks<'a> {
    /// Takes each lock once, in address order, so that queues that share buffers cannot deadlock.
    pub(crate) fn take(steps: &'a [Step]) -> Result<Self, Error> {
        let mut uses = Vec::new();
        for step in steps {
            for (index, operand) in step.inputs().iter().chain(step.outputs()).enumerate() {
                let buffer = HostBuffer::of(operand)?;
                uses.extend(buffer.owned.is_some().then_some((buffer, index >= step.inputs().len())));
            }
        }
        uses.sort_unstable_by_key(|&(buffer, write)| (buffer.start, !write));
        uses.dedup_by_key(|(buffer, _)| buffer.start);
        Ok(Locks { _guards: uses.into_iter().filter_map(|(buffer, write)| buffer.lock(write)).collect() })
    }
}

/// The most inputs that the planner accepts.
pub(crate) const MAX_INPUTS: usize = 24;

/// The most outputs beyond the first that the planner accepts of a fused op.
pub(crate) const MAX_EXTRA_OUTPUTS: usize = 7;

/// The bytes that each operand of a signature spans: the inputs, and then the outputs.
pub(crate) struct Spans(Vec<usize>);

impl Spans {
    pub(crate) fn of(signature: &Signature) -> Self {
        Spans(signature.inputs().iter().chain(signature.outputs()).map(TensorDesc::span).collect())
    }
}

/// A step's memory.
pub(crate) struct Operands<'a> {
    /// In the signature's order. An input that is also an output is empty.
    pub(crate) inputs: &'a [&'a [u8]],
    pub(crate) output: &'a mut [u8],
    /// The outputs after the first. The unused entries are empty.
    pub(crate) extra_outputs: [&'a mut [u8]; MAX_EXTRA_OUTPUTS],
}

impl Operands<'_> {
    /// Calls `body` with the memory of `step`.
    ///
    /// # Safety
    ///
    /// [`Locks`] that cover `step` must be held throughout, and no other `Operands` under them may be alive. `spans`
    /// must be those of the step's signature.
    pub(crate) unsafe fn with(
        step: &Step,
        Spans(spans): &Spans,
        body: impl FnOnce(Operands) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let range = |operand, bytes| HostBuffer::of(operand)?.range(operand.offset, bytes);
        let (input_spans, output_spans) = spans.split_at(step.inputs().len());
        let mut written = [ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0); 1 + MAX_EXTRA_OUTPUTS];
        for (index, (operand, &span)) in step.outputs().iter().zip(output_spans).enumerate() {
            written[index] = range(operand, span)?;
        }
        let mut inputs: [&[u8]; MAX_INPUTS] = Default::default();
        for (index, (operand, &span)) in step.inputs().iter().zip(input_spans).enumerate() {
            let input = range(operand, span)?;
            if !written[..output_spans.len()].iter().any(|&output| ptr::eq(input, output)) {
                // SAFETY: the range is in bounds, the caller keeps writers out, and a step's output overlaps
                // an input only by being the same range.
                inputs[index] = unsafe { &*input };
            }
        }
        // SAFETY: each range is empty or in bounds, the caller keeps others out, a step's outputs do not overlap each
        // other, and no slice above overlaps one.
        let [output, extra_outputs @ ..] = written.map(|range| unsafe { &mut *range });
        body(Operands { inputs: &inputs[..step.inputs().len()], output, extra_outputs })
    }
}
