//! Asynchronous uploads of small buffers.
//!
//! A host sends half a dozen small inputs per token, and synchronizing after each costs more than the copy. So they are
//! copied to a pinned staging buffer and enqueued on the transfer stream, which every other stream waits for before it
//! starts work.

use super::*;
use crate::runtime::context::ContextGuard;
use crate::vendor::Address;

/// Beyond this, staging takes longer than the synchronization that it saves.
const MAX_UPLOAD_BYTES: usize = 64 << 10;
const STAGING_BYTES: usize = 4 * MAX_UPLOAD_BYTES;
const CACHE_LINE_BYTES: usize = 64;

/// The staging buffer, whose first `used` bytes the card may still be reading.
#[derive(Default)]
pub(crate) struct Uploads {
    staging: Option<SendHandle>,
    used: usize,
}

impl Uploads {
    /// Starts a write to a checked range. Returns false if the caller must do the write itself.
    pub fn start(&mut self, context: &Context, to: Address, data: &[u8]) -> Result<bool, Error> {
        if !(1..=MAX_UPLOAD_BYTES).contains(&data.len()) {
            return Ok(false);
        }
        let current = context.enter()?;
        let stream = current.transfer_stream()?;
        let Some(staging) = self.staging(context, &current) else { return Ok(false) };
        if self.used + data.len() > STAGING_BYTES {
            self.finish(context)?;
        }
        let from = staging.wrapping_add(self.used);
        self.used += data.len().next_multiple_of(CACHE_LINE_BYTES);
        // SAFETY: this part of the staging buffer is in bounds and unused, and stays as it is until `finish` has waited.
        let status = unsafe {
            from.copy_from_nonoverlapping(data.as_ptr(), data.len());
            (current.api().copy_to_device)(to, from.cast(), data.len(), stream)
        };
        context.check(status, "copying to the card").map(|()| true)
    }

    fn staging(&mut self, context: &Context, current: &ContextGuard<'_>) -> Option<*mut u8> {
        if self.staging.is_none() {
            let mut start = ptr::null_mut();
            // SAFETY: the pointer is to a live address.
            let status = unsafe { (current.api().allocate_pinned)(&mut start, STAGING_BYTES, 0) };
            self.staging = context.check(status, "pinning memory").ok().map(|()| SendHandle(start));
        }
        self.staging.map(|start| start.0.cast())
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

    /// Frees the staging buffer, once the card is idle.
    pub fn free(&mut self, api: &DriverApi) {
        if let Some(SendHandle(start)) = self.staging.take() {
            // SAFETY: the memory is ours, and no longer named.
            unsafe { (api.free_pinned)(start) };
        }
    }
}
