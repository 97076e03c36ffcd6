//! A card's memory.

use std::any::Any;

use gyre_graph::{Buffer, Memory, check_range};

use super::*;
use crate::vendor::Address;

pub(crate) fn memory(context: &Context) -> Result<Memory, Error> {
    let current = context.enter()?;
    let (mut free, mut total) = (0, 0);
    // SAFETY: both pointers are to live integers.
    context.check(unsafe { (current.api().memory_info)(&mut free, &mut total) }, "measuring memory")?;
    Ok(Memory { free, total })
}

/// One allocation. Dropping it waits for our streams, so work in flight keeps its operands.
pub(crate) struct Allocation {
    pub context: Arc<Context>,
    pub address: Address,
    size: usize,
    is_borrowed: bool,
}

impl Allocation {
    pub fn new(context: &Arc<Context>, size: usize) -> Result<Self, Error> {
        let current = context.enter()?;
        let mut address = 0;
        // CUDA refuses zero bytes, but hosts still want an address. Kernels read quantized blocks in whole 4-byte
        // words.
        let padded = size.max(1).checked_next_multiple_of(4).unwrap_or(size);
        // SAFETY: the pointer is to a live address.
        let status = unsafe { (current.api().allocate)(&mut address, padded) };
        context.check_allocation(status, "allocating", size, &context.name)?;
        Ok(Self { context: context.clone(), address, size, is_borrowed: false })
    }

    /// Memory that someone else owns and frees.
    pub fn borrowed(context: &Arc<Context>, address: Address, size: usize) -> Self {
        Self { context: context.clone(), address, size, is_borrowed: true }
    }

    /// `buffer`, if it was allocated in `context`.
    pub fn of<'a>(buffer: &'a dyn Buffer, context: &Arc<Context>) -> Result<&'a Self, Error> {
        let allocation = (buffer as &dyn Any).downcast_ref::<Self>();
        allocation.filter(|it| Arc::ptr_eq(&it.context, context)).ok_or_else(|| context.wrong_device())
    }

    /// `buffer`, if it is on any card of `context`'s driver.
    pub fn of_any_card<'a>(buffer: &'a dyn Buffer, context: &Context) -> Result<&'a Self, Error> {
        let allocation = (buffer as &dyn Any).downcast_ref::<Self>();
        allocation.filter(|it| it.context.is_peer_of(context)).ok_or_else(|| context.wrong_device())
    }

    /// Starts a transfer of a checked range, and waits for it. The drivers' own blocking calls may return while
    /// the data is still on its way, and our streams would not wait for it.
    fn transfer(
        &self,
        action: &str,
        offset: usize,
        bytes: usize,
        start: impl FnOnce(&DriverApi, Address, Handle) -> Result<(), Error>,
    ) -> Result<(), Error> {
        check_range(offset, bytes, self.size)?;
        if bytes == 0 {
            return Ok(());
        }
        let current = self.context.enter()?;
        let stream = current.transfer_stream()?;
        let started = start(current.api(), self.address + offset as Address, stream);
        // SAFETY: the stream lives as long as the context.
        let ended = unsafe { (current.api().stream_synchronize)(stream) };
        started.and(self.context.check(ended, action))
    }
}

impl Buffer for Allocation {
    fn size(&self) -> usize {
        self.size
    }

    fn address(&self) -> usize {
        self.address as usize
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<(), Error> {
        check_range(offset, data.len(), self.size)?;
        // The owner of borrowed memory has streams of its own, which would not wait for the upload.
        if !self.is_borrowed
            && self.context.uploads().start(&self.context, self.address + offset as Address, data)?
        {
            return Ok(());
        }
        // SAFETY: `transfer` checks the range, and waits until `data` has been read.
        self.transfer("copying to the card", offset, data.len(), |_, to, stream| unsafe {
            self.context.upload(stream, to, data.as_ptr(), data.len())
        })
    }

    fn read(&self, offset: usize, data: &mut [u8]) -> Result<(), Error> {
        const ACTION: &str = "copying from the card";
        // SAFETY: `transfer` checks the range, and waits until `data` has been written.
        self.transfer(ACTION, offset, data.len(), |api, from, stream| unsafe {
            self.context.check((api.copy_to_host)(data.as_mut_ptr().cast(), from, data.len(), stream), ACTION)
        })
    }

    fn fill(&self, offset: usize, bytes: usize, value: u8) -> Result<(), Error> {
        const ACTION: &str = "filling memory";
        // SAFETY: `transfer` checks the range.
        self.transfer(ACTION, offset, bytes, |api, to, stream| unsafe {
            self.context.check((api.fill)(to, value, bytes, stream), ACTION)
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: only our own allocation is freed, and `release` waits for work that may use it.
        self.context.release(|api| if self.is_borrowed { 0 } else { unsafe { (api.free)(self.address) } });
    }
}
