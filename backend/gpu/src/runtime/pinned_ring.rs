//! Large uploads from pageable memory, through a ring of pinned slots.
//!
//! The drivers stage pageable memory on one thread, at a fraction of the speed of PCIe, and a model may be too large to
//! pin. So several threads fill one slot while the card reads the slots before it.

use std::num::NonZero;
use std::{slice, thread};

use super::*;
use crate::runtime::parallel_copy::ParallelCopy;
use crate::vendor::Address;
use crate::vendor::driver::EVENT_DISABLE_TIMING;

/// Below this, the driver's own staging is as fast.
pub(crate) const MIN_RING_UPLOAD_BYTES: usize = 256 << 10;
const SLOT_BYTES: usize = 2 << 20;
const SLOTS: usize = 8;
/// A server's core copies some 4 GB/s, and PCIe 5 takes 50.
const MAX_THREADS: usize = 12;

/// One card's ring. It takes no memory and no threads until the first large upload.
#[derive(Default)]
pub(crate) enum PinnedRing {
    #[default]
    Unopened,
    Open(Slots),
    Unavailable,
}

pub(crate) struct Slots {
    start: SendHandle,
    /// For each slot, the end of the last copy from it.
    events: Vec<SendHandle>,
    next: usize,
    threads: ParallelCopy,
}

impl PinnedRing {
    /// The slots, unless memory cannot be pinned. The card must be current.
    pub fn open(&mut self, context: &Context) -> Option<&mut Slots> {
        if let Self::Unopened = self {
            let slots = Slots::new(context);
            let slots = slots.inspect_err(|error| log::warn!("{error}; large uploads will be slower"));
            *self = slots.map_or(Self::Unavailable, Self::Open);
        }
        if let Self::Open(slots) = self { Some(slots) } else { None }
    }

    /// Frees the slots, once the card is idle.
    pub fn free(&mut self, api: &DriverApi) {
        if let Self::Open(slots) = std::mem::take(self) {
            slots.free(api);
        }
    }
}

impl Slots {
    fn new(context: &Context) -> Result<Self, Error> {
        let (api, mut start) = (&context.driver.api, ptr::null_mut());
        // SAFETY: the pointer is to a live address.
        let status = unsafe { (api.allocate_pinned)(&mut start, SLOTS * SLOT_BYTES, 0) };
        context.check(status, "pinning memory")?;
        // A copy waits for any thread that is descheduled, so some processors stay free.
        let threads = (thread::available_parallelism().map_or(1, NonZero::get) * 3 / 4).min(MAX_THREADS);
        let mut slots = Self {
            start: SendHandle(start),
            events: Vec::new(),
            next: 0,
            threads: ParallelCopy::new(threads),
        };
        for _ in 0..SLOTS {
            match context.create_event(context.constant(EVENT_DISABLE_TIMING).cast_unsigned()) {
                Ok(event) => slots.events.push(event),
                Err(error) => {
                    slots.free(api);
                    return Err(error);
                }
            }
        }
        Ok(slots)
    }

    /// Enqueues a copy of `data`, all of which has been read when this returns.
    ///
    /// # Safety
    /// The card is current, the stream is its own, and the range at `to` is its memory until the stream is done.
    pub unsafe fn upload(
        &mut self,
        context: &Context,
        stream: Handle,
        mut to: Address,
        data: &[u8],
    ) -> Result<(), Error> {
        const ACTION: &str = "copying to the card";
        let api = &context.driver.api;
        // Equal chunks, since a short last one would leave the bus idle.
        let chunk_bytes = data.len().div_ceil(data.len().div_ceil(SLOT_BYTES)).next_multiple_of(4096);
        for chunk in data.chunks(chunk_bytes) {
            let (slot, event) =
                (self.start.0.wrapping_byte_add(self.next * SLOT_BYTES), self.events[self.next].0);
            // SAFETY: the caller's promise. The chunk fits the slot, which the card has read once its event is
            // reached. If no event could be recorded, the wait for the whole stream stands in for it.
            unsafe {
                context.check((api.event_synchronize)(event), ACTION)?;
                self.threads.copy(slice::from_raw_parts_mut(slot.cast(), chunk.len()), chunk);
                context.check((api.copy_to_device)(to, slot, chunk.len(), stream), ACTION)?;
                let recorded = context.check((api.event_record)(event, stream), ACTION);
                recorded.or_else(|_| context.check((api.stream_synchronize)(stream), ACTION))?;
            }
            self.next = (self.next + 1) % SLOTS;
            to += chunk.len() as Address;
        }
        Ok(())
    }

    fn free(self, api: &DriverApi) {
        // SAFETY: the events and the memory are ours, and no longer named.
        unsafe {
            self.events.iter().for_each(|event| _ = (api.event_destroy)(event.0));
            (api.free_pinned)(self.start.0);
        }
    }
}
