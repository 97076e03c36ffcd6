//! Small writes to a card, which return before they arrive.
//!
//! A host sends half a dozen small inputs for each token, and waiting for each costs more than sending it. So they
//! are copied aside and queued on the stream of transfers, for which every other stream waits before it starts work.

use std::ptr;

use gyre_graph::Error;

use crate::runtime::context::{Context, Current, Shared};
use crate::vendor::Address;
use crate::vendor::driver::DriverApi;

/// Beyond this, copying aside takes longer than the wait that it saves.
const LARGEST_BYTES: usize = 64 << 10;
const STAGE_BYTES: usize = 4 * LARGEST_BYTES;
const CACHE_LINE_BYTES: usize = 64;

/// Pinned memory, whose first `used` bytes the card may still be reading.
#[derive(Default)]
pub(crate) struct Uploads {
    stage: Option<Shared>,
    used: usize,
}

impl Uploads {
    /// Starts a write to a checked range. False leaves it to the caller.
    pub fn start(&mut self, context: &Context, to: Address, data: &[u8]) -> Result<bool, Error> {
        if !(1..=LARGEST_BYTES).contains(&data.len()) {
            return Ok(false);
        }
        let current = context.enter()?;
        let stream = current.transfer_stream()?;
        let Some(stage) = self.stage(context, &current) else { return Ok(false) };
        if self.used + data.len() > STAGE_BYTES {
            self.finish(context)?;
        }
        let from = stage.wrapping_add(self.used);
        self.used += data.len().next_multiple_of(CACHE_LINE_BYTES);
        // SAFETY: this part of the stage is in bounds and unused, and stays as it is until `finish` has waited.
        let status = unsafe {
            from.copy_from_nonoverlapping(data.as_ptr(), data.len());
            (current.api().copy_to_device)(to, from.cast(), data.len(), stream)
        };
        context.check(status, "copying to the card").map(|()| true)
    }

    fn stage(&mut self, context: &Context, current: &Current<'_>) -> Option<*mut u8> {
        if self.stage.is_none() {
            let mut start = ptr::null_mut();
            // SAFETY: the pointer is to a live address.
            let status = unsafe { (current.api().allocate_pinned)(&mut start, STAGE_BYTES, 0) };
            self.stage = context.check(status, "pinning memory").ok().map(|()| Shared(start));
        }
        self.stage.map(|start| start.0.cast())
    }

    /// Waits for the writes that were started.
    pub fn finish(&mut self, context: &Context) -> Result<(), Error> {
        if self.used > 0 {
            let current = context.enter()?;
            // SAFETY: the stream lives as long as the context.
            let status = unsafe { (current.api().stream_synchronize)(current.transfer_stream()?) };
            context.check(status, "copying to the card")?;
            self.used = 0;
        }
        Ok(())
    }

    /// Frees the stage, once the card is idle.
    pub fn free(&mut self, api: &DriverApi) {
        if let Some(Shared(start)) = self.stage.take() {
            // SAFETY: the memory is ours, and no longer named.
            unsafe { (api.free_pinned)(start) };
        }
    }
}
