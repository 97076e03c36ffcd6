//! `ggml_backend_buffer_type` and `ggml_backend_buffer` for memory that the host reaches only through us.

use std::ffi::c_void;
use std::slice;

use gyre_graph::check_range;

use super::*;
use crate::ggml::abi::{BufferCallbacks, Slots};

const TYPE_CALLBACKS: BufferTypeCallbacks =
    BufferTypeCallbacks { get_name, alloc_buffer, get_alignment, is_host };
const CALLBACKS: BufferCallbacks =
    BufferCallbacks { free_buffer, get_base, memset_tensor, set_tensor, get_tensor, clear };

struct Allocator {
    device: Arc<dyn Device>,
    plans: Arc<PlanCache>,
    int8: Option<Arc<Int8Weights>>,
    name: CString,
    buffer_slots: Slots,
    /// Which word of a buffer is its context: the second after its table.
    context_word: usize,
}

/// A buffer's context.
struct Allocation {
    memory: Arc<dyn Buffer>,
    allocator: &'static Allocator,
    /// ggml's transfers return no status, so a failed one makes graphs that use this buffer fail instead.
    is_corrupt: AtomicBool,
}

/// Makes the buffer type of `device`, which the host knows as `owner`. It lives as long as the process.
pub fn create_type(
    owner: *mut abi::Device,
    layout: &Layout,
    device: Arc<dyn Device>,
    plans: Arc<PlanCache>,
    int8: Option<Arc<Int8Weights>>,
) -> *mut abi::BufferType {
    let allocator = Allocator {
        name: c_string(&device.info().name),
        device,
        plans,
        int8,
        buffer_slots: layout.buffer,
        context_word: layout.buffer.count() + 1,
    };
    Object::create(|_| (fields(&[], layout.buffer_type, &TYPE_CALLBACKS, &[owner.cast()]), allocator))
}

/// Where `tensor` is in `buffer`.
///
/// # Safety
/// `buffer` is valid, and of a type from [`create_type`].
pub unsafe fn locate(buffer: *mut abi::Buffer, tensor: Tensor) -> Result<Operand, Error> {
    let fault = |fault| Error::Misuse(format!("the tensor `{}` is in a buffer that {fault}", tensor.name()));
    // SAFETY: the caller's promise. The context is null in the empty buffers that the host makes itself.
    let allocation = unsafe { context(buffer).as_ref() }.ok_or_else(|| fault("is empty"))?;
    if allocation.is_corrupt.load(Ordering::Relaxed) {
        return Err(fault("a failed transfer has corrupted"));
    }
    Ok(Operand { buffer: allocation.memory.clone(), offset: allocation.offset(tensor.data(), 0) })
}

/// Makes graphs that use `buffer` fail from now on.
///
/// # Safety
/// As for [`locate`].
pub unsafe fn mark_corrupt(buffer: *mut abi::Buffer) {
    // SAFETY: as in `locate`.
    if let Some(allocation) = unsafe { context(buffer).as_ref() } {
        allocation.mark_corrupt();
    }
}

impl Allocation {
    fn mark_corrupt(&self) {
        self.is_corrupt.store(true, Ordering::Relaxed);
        self.allocator.plans.forget(&self.memory);
    }

    /// Readies a range to be overwritten, and returns the memory that it is in.
    fn for_writing(&self, offset: usize, bytes: usize) -> Result<&dyn Buffer, Error> {
        if let Some(int8) = &self.allocator.int8 {
            check_range(offset, bytes, self.memory.size())?;
            int8.release(&Operand { buffer: self.memory.clone(), offset }, bytes)?;
        }
        Ok(&*self.memory)
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<(), Error> {
        self.for_writing(offset, data.len())?.write(offset, data)
    }

    fn fill(&self, offset: usize, bytes: usize, value: u8) -> Result<(), Error> {
        self.for_writing(offset, bytes)?.fill(offset, bytes, value)
    }

    fn read(&self, offset: usize, data: &mut [u8]) -> Result<(), Error> {
        match &self.allocator.int8 {
            Some(int8) => int8.read(&Operand { buffer: self.memory.clone(), offset }, data),
            None => self.memory.read(offset, data),
        }
    }

    /// An address outside the buffer gives an offset that every transfer and step rejects.
    fn offset(&self, address: *mut u8, further: usize) -> usize {
        address.addr().wrapping_sub(self.memory.address()).saturating_add(further)
    }
}

/// # Safety
/// `buffer` is valid, and of a type from [`create_type`].
unsafe fn context(buffer: *mut abi::Buffer) -> *mut Allocation {
    // SAFETY: the caller's promise; the word is a field of the buffer in the layout that was measured.
    unsafe {
        let allocator = Object::<Allocator>::state((ggml().functions.ggml_backend_buffer_get_type)(buffer));
        buffer.cast::<*mut Allocation>().add(allocator.context_word).read()
    }
}

/// Runs a transfer behind the guard, and remembers a failure.
///
/// # Safety
/// `buffer` came from `alloc_buffer`, as any that the host finds our callbacks in did.
unsafe fn transfer(buffer: *mut abi::Buffer, body: impl FnOnce(&Allocation) -> Result<(), Error>) {
    guard((), || {
        // SAFETY: the caller's promise.
        let allocation = unsafe { &*context(buffer) };
        let attempt =
            || body(allocation).inspect_err(|error| log::error!("a transfer failed: {error}")).is_ok();
        if !guard(false, attempt) {
            allocation.mark_corrupt();
        }
    });
}

unsafe extern "C" fn get_name(buffer_type: *mut abi::BufferType) -> *const c_char {
    // SAFETY: the host passes the type in which it found this callback.
    guard(ptr::null(), || unsafe { Object::<Allocator>::state(buffer_type) }.name.as_ptr())
}

pub(super) unsafe extern "C" fn get_alignment(_: *mut abi::BufferType) -> usize {
    BUFFER_ALIGNMENT
}

unsafe extern "C" fn is_host(_: *mut abi::BufferType) -> bool {
    false
}

unsafe extern "C" fn alloc_buffer(buffer_type: *mut abi::BufferType, bytes: usize) -> *mut abi::Buffer {
    guard(ptr::null_mut(), || {
        // SAFETY: the host passes the type in which it found this callback.
        let allocator = unsafe { Object::<Allocator>::state(buffer_type) };
        let Ok(memory) = allocator.device.allocate(bytes).inspect_err(|error| log::error!("{error}")) else {
            return ptr::null_mut();
        };
        let context =
            Box::into_raw(Box::new(Allocation { memory, allocator, is_corrupt: AtomicBool::new(false) }));
        let fields = fields(&[], allocator.buffer_slots, &CALLBACKS, &[buffer_type.cast(), context.cast()]);
        // The host frees buffers with its own allocator, so we take over one of its making.
        let buffer = ggml().empty_buffer(bytes);
        // SAFETY: in the layout that was measured, a buffer starts with its table, type and context.
        unsafe { buffer.cast::<Word>().copy_from_nonoverlapping(fields.as_ptr(), fields.len()) };
        buffer
    })
}

unsafe extern "C" fn free_buffer(buffer: *mut abi::Buffer) {
    guard((), || {
        // SAFETY: the buffer is ours, so its context is a box; the host frees a buffer once.
        let allocation = unsafe { Box::from_raw(context(buffer)) };
        allocation.allocator.plans.forget(&allocation.memory);
        // Records keep their buffers alive too. This cannot fail, as it leaves no part of a matrix to restore.
        _ = allocation.for_writing(0, allocation.memory.size());
    });
}

unsafe extern "C" fn get_base(buffer: *mut abi::Buffer) -> *mut c_void {
    // SAFETY: the buffer is ours. The host only does arithmetic with the address.
    guard(ptr::null_mut(), || ptr::without_provenance_mut(unsafe { &*context(buffer) }.memory.address()))
}

unsafe extern "C" fn memset_tensor(
    buffer: *mut abi::Buffer,
    tensor: *mut abi::Tensor,
    value: u8,
    offset: usize,
    bytes: usize,
) {
    // SAFETY: the buffer is ours, and the tensor is in it.
    unsafe { transfer(buffer, |to| to.fill(to.offset((*tensor).data.cast(), offset), bytes, value)) }
}

unsafe extern "C" fn set_tensor(
    buffer: *mut abi::Buffer,
    tensor: *mut abi::Tensor,
    data: *const c_void,
    offset: usize,
    bytes: usize,
) {
    if bytes == 0 {
        return;
    }
    // SAFETY: the buffer is ours, the tensor is in it, and the host lends `bytes` bytes at `data`.
    unsafe {
        let data = slice::from_raw_parts(data.cast(), bytes);
        transfer(buffer, |to| to.write(to.offset((*tensor).data.cast(), offset), data));
    }
}

unsafe extern "C" fn get_tensor(
    buffer: *mut abi::Buffer,
    tensor: *const abi::Tensor,
    data: *mut c_void,
    offset: usize,
    bytes: usize,
) {
    if bytes == 0 {
        return;
    }
    // SAFETY: the buffer is ours, the tensor is in it, and the host lends `bytes` bytes at `data`, which
    // are only written.
    unsafe {
        let data = slice::from_raw_parts_mut(data.cast(), bytes);
        transfer(buffer, |from| from.read(from.offset((*tensor).data.cast(), offset), data));
    }
}

unsafe extern "C" fn clear(buffer: *mut abi::Buffer, value: u8) {
    // SAFETY: the buffer is ours.
    unsafe { transfer(buffer, |to| to.fill(0, to.memory.size(), value)) }
}
