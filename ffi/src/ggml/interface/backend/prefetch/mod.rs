//! Uploads the next split's weights from host memory while the GPU computes this one.
//!
//! The scheduler waits for the GPU before it uploads weights, so the bus would be idle while the GPU works. Instead,
//! `graph_compute` uses that time to send the start of the next matrix to a buffer of our own. When the host asks for
//! those bytes, they are copied within the card.
//!
//! Nothing tells a backend that weights in host memory were changed or freed. So they are read only during a split of
//! the graph that holds them, and kept only until their own split, with no other backend and no eval callback in
//! between. The scheduler does not return to its caller meanwhile, unless one of our splits fails. It does call the
//! host's copy callback, so unless the user says otherwise, only weights in read-only memory are prefetched.

mod schedule;

use std::ops::Range;

use gyre_graph::{Buffer, Device};

pub use self::schedule::Schedule;
use super::*;

/// Two chunks are under way at a time, so little is sent after the GPU has finished. That may be of unused experts.
const CHUNK_BYTES: usize = 2 << 20;
/// The card's memory that is left for scratch to grow into, and for whatever else the host allocates.
const RESERVED_BYTES: usize = 512 << 20;

#[derive(Default)]
pub struct Prefetch {
    next: Option<Weight>,
    staging: Option<Staging>,
}

/// The matrix that the host will ask for next.
struct Weight {
    start: *mut u8,
    bytes: usize,
    /// How many bytes from its start are in the staging buffer, or on their way.
    sent: usize,
    /// How many of its bytes the host has asked for.
    requested: usize,
    /// Whether the host asked for most of the matrix before this one. It skips unused experts, and those in its cache.
    is_expected: bool,
}

struct Staging {
    buffer: Arc<dyn Buffer>,
    /// For the uploads, so that they run beside the backend's queue.
    queue: Box<dyn Queue>,
    /// The ends of the last two chunks, the later one first.
    filled: [Box<dyn Event>; 2],
    /// The end of the last copy from the buffer.
    read: Box<dyn Event>,
    computed: Box<dyn Event>,
}

impl Staging {
    /// With up to `bytes` bytes, if the card has room.
    fn open(device: &dyn Device, bytes: usize) -> Result<Option<Self>, Error> {
        let bytes @ 1.. = bytes.min(device.memory()?.free.saturating_sub(RESERVED_BYTES)) else {
            return Ok(None);
        };
        log::debug!("{} prefetches weights into {bytes} bytes", device.info().name);
        Ok(Some(Self {
            buffer: device.allocate(bytes)?,
            queue: device.open_queue()?,
            filled: [device.create_event()?, device.create_event()?],
            read: device.create_event()?,
            computed: device.create_event()?,
        }))
    }

    fn at(&self, offset: usize) -> Operand {
        Operand { buffer: self.buffer.clone(), offset }
    }

    /// Sends more of `weight` until `compute` has finished what it was given.
    ///
    /// # Safety
    /// The weight's memory is valid and unchanged until our queue is done.
    unsafe fn fill(&mut self, weight: &mut Weight, compute: &mut dyn Queue) -> Result<(), Error> {
        compute.record(&*self.computed)?;
        self.queue.wait(&*self.read)?;
        // SAFETY: the caller's promise.
        let buffer = unsafe { gyre_gpu::borrow_host_memory(weight.start, weight.bytes) };
        let source = Operand { buffer, offset: 0 };
        let end = weight.bytes.min(self.buffer.size());
        while weight.sent < end {
            self.filled[1].synchronize()?;
            if gyre_gpu::is_reached(&*self.computed)? {
                break;
            }
            let (to, bytes) = (self.at(weight.sent), CHUNK_BYTES.min(end - weight.sent));
            self.queue.copy(&source.after(weight.sent), &to, bytes)?;
            self.filled.reverse();
            self.queue.record(&*self.filled[0])?;
            weight.sent += bytes;
        }
        Ok(())
    }

    fn copy_out(
        &self,
        offset: usize,
        to: &Operand,
        bytes: usize,
        queue: &mut dyn Queue,
    ) -> Result<(), Error> {
        queue.wait(&*self.filled[0])?;
        queue.copy(&self.at(offset), to, bytes)?;
        queue.record(&*self.read)
    }
}

impl Prefetch {
    /// Drops what was sent, and frees the buffer once the card is idle.
    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// Follows a split that was started on `queue`, and returns once that has ended or `next` is on its way. The graph's
    /// largest weights have `largest` bytes.
    ///
    /// # Safety
    /// `next` is in host memory, and stays valid and unchanged until a later call names another or [`Self::clear`] is
    /// called.
    pub unsafe fn run(
        &mut self,
        next: Option<Tensor>,
        largest: usize,
        device: &dyn Device,
        queue: &mut dyn Queue,
    ) {
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { self.try_run(next, largest, device, queue) } {
            self.give_up(&error);
        }
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn try_run(
        &mut self,
        next: Option<Tensor>,
        largest: usize,
        device: &dyn Device,
        queue: &mut dyn Queue,
    ) -> Result<(), Error> {
        let next = next.map(|next| (next.data(), next.span()));
        if next != self.next.as_ref().map(|weight| (weight.start, weight.bytes)) {
            let is_expected = self.next.take().is_some_and(|last| 2 * last.requested >= last.bytes);
            self.next =
                next.map(|(start, bytes)| Weight { start, bytes, sent: 0, is_expected, requested: 0 });
            // Pinned weights are read in the background, and the host does not know to wait for that.
            self.staging.as_ref().map_or(Ok(()), |staging| staging.filled[0].synchronize())?;
        }
        let Some(weight) = self.next.as_mut().filter(|weight| weight.is_expected) else { return Ok(()) };
        if self.staging.is_none() {
            self.staging = Staging::open(device, largest)?;
        }
        // SAFETY: the caller's promise, and the wait above.
        self.staging.as_mut().map_or(Ok(()), |staging| unsafe { staging.fill(weight, queue) })
    }

    /// Whether `data` lies in the matrix that the host was expected to upload next.
    pub fn awaits(&self, data: *const c_void) -> bool {
        self.next.as_ref().is_some_and(|weight| data.addr().wrapping_sub(weight.start.addr()) < weight.bytes)
    }

    /// For an upload of `bytes` bytes at `data`, copies those at its start that are on the card already, and returns
    /// how many they are.
    pub fn take(&mut self, data: *const c_void, to: &Operand, bytes: usize, queue: &mut dyn Queue) -> usize {
        let is_awaited = self.awaits(data);
        let Some(weight) = self.next.as_mut().filter(|_| is_awaited) else { return 0 };
        weight.requested += bytes;
        let offset = data.addr() - weight.start.addr();
        let (Some(staging), bytes @ 1..) = (&self.staging, bytes.min(weight.sent.saturating_sub(offset)))
        else {
            return 0;
        };
        staging
            .copy_out(offset, to, bytes, queue)
            .inspect_err(|error| self.give_up(error))
            .map_or(0, |()| bytes)
    }

    fn give_up(&mut self, error: &Error) {
        log::debug!("{error}, so some weights are not prefetched");
        self.clear();
    }
}
