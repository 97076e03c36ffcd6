//! Memory that the caller holds: allocated on a device, or borrowed.

use super::arguments::checked_start;
use super::*;

/// Memory of one device, in which the tensors of any number of graphs may live.
pub struct Buffer {
    pub(super) device: Arc<dyn gyre::Device>,
    pub(super) inner: Arc<dyn gyre::Buffer>,
}

fn handle(device: &Device, inner: Arc<dyn gyre::Buffer>) -> *mut Buffer {
    Box::into_raw(Box::new(Buffer { device: Arc::clone(&device.inner), inner }))
}

/// Allocates `bytes` on `device`. The contents are unspecified.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_buffer_new(
    device: Option<&Device>,
    bytes: usize,
    out: *mut *mut Buffer,
) -> Status {
    let allocate = || {
        let device = given(device, "device")?;
        Ok(handle(device, device.inner.allocate(bytes)?))
    };
    // SAFETY: the header's rule for pointers.
    unsafe { produce(out, allocate) }
}

/// Presents the caller's memory as a buffer, without a copy. For the CPU, `data` is an ordinary pointer, and may be
/// read-only if nothing writes it. For a GPU it is a device pointer of that card, as from cudaMalloc or hipMalloc,
/// and the rest of its last 4-byte word must be readable.
///
/// The memory stays the caller's. It must outlive this buffer and every graph and program that uses it. During a
/// run or a transfer, nothing else may write it, nor read what gyre writes: synchronize your own streams first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_buffer_borrow(
    device: Option<&Device>,
    data: *mut c_void,
    bytes: usize,
    out: *mut *mut Buffer,
) -> Status {
    let borrow = || {
        let device = given(device, "device")?;
        checked_start(data.cast::<u8>(), bytes, "data")?;
        // SAFETY: the caller has taken on the terms of both functions.
        let buffer = unsafe {
            match device.inner.info().kind {
                DeviceKind::Cpu => gyre::borrow_memory(data.cast(), bytes),
                _ => gyre::borrow_device_memory(&*device.inner, data.addr(), bytes)?,
            }
        };
        Ok(handle(device, buffer))
    };
    // SAFETY: the header's rule for pointers.
    unsafe { produce(out, borrow) }
}

/// Frees the handle. Allocated memory goes with the last graph or program that uses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_buffer_free(buffer: Option<Box<Buffer>>) {
    release(buffer);
}

/// The first byte's address on the buffer's device; null for a null buffer. Only gyre waits for a write to memory that
/// it allocated on a card, so borrow what your own kernels also use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_buffer_address(buffer: Option<&Buffer>) -> *mut c_void {
    ptr::with_exposed_provenance_mut(buffer.map_or(0, |buffer| buffer.inner.address()))
}

/// Copies `bytes` from host memory outside the buffer to `offset` in it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_buffer_write(
    buffer: Option<&Buffer>,
    offset: usize,
    data: *const c_void,
    bytes: usize,
) -> Status {
    // SAFETY: the header's rule for pointers.
    call(|| Ok(given(buffer, "buffer")?.inner.write(offset, unsafe { source(data, bytes) }?)?))
}

/// Copies `bytes` from `offset` in the buffer to host memory outside it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gyre_buffer_read(
    buffer: Option<&Buffer>,
    offset: usize,
    data: *mut c_void,
    bytes: usize,
) -> Status {
    // SAFETY: the header's rule for pointers.
    call(|| Ok(given(buffer, "buffer")?.inner.read(offset, unsafe { destination(data, bytes) }?)?))
}
