//! The buffer type of host memory that a card copies in the background.
//!
//! Its buffers are the host's own CPU buffers over our memory, with our type and our way of freeing.

use super::device_buffer::get_alignment;
use super::*;

const CALLBACKS: BufferTypeCallbacks = BufferTypeCallbacks { get_name, alloc_buffer, get_alignment, is_host };

/// Memory by the address of its buffer, whose context is the host's to use.
type Allocations = HashMap<usize, Arc<dyn Buffer>>;

struct Allocator {
    device: Arc<dyn Device>,
    name: CString,
    /// Which word of a buffer is its type: the first after its table.
    type_word: usize,
    allocations: Mutex<Allocations>,
}

/// Makes the pinned type of `device`, which the host knows as `owner`. It lives as long as the process.
pub fn create_type(
    owner: *mut abi::Device,
    layout: &Layout,
    device: Arc<dyn Device>,
) -> *mut abi::BufferType {
    let name = c_string(&format!("{}_Host", device.info().name));
    let allocator =
        Allocator { device, name, type_word: layout.buffer.count(), allocations: Mutex::default() };
    Object::create(|_| (fields(&[], layout.buffer_type, &CALLBACKS, &[owner.cast()]), allocator))
}

unsafe extern "C" fn get_name(buffer_type: *mut abi::BufferType) -> *const c_char {
    // SAFETY: the host passes the type in which it found this callback.
    guard(ptr::null(), || unsafe { Object::<Allocator>::state(buffer_type) }.name.as_ptr())
}

unsafe extern "C" fn is_host(_: *mut abi::BufferType) -> bool {
    true
}

unsafe extern "C" fn alloc_buffer(buffer_type: *mut abi::BufferType, bytes: usize) -> *mut abi::Buffer {
    guard(ptr::null_mut(), || {
        let host = &ggml().functions;
        // SAFETY: the host passes the type in which it found this callback.
        let allocator = unsafe { Object::<Allocator>::state(buffer_type) };
        let memory = match allocator.device.allocate_pinned(bytes) {
            Ok(memory) => memory,
            Err(error) => {
                log::warn!("{error}; ordinary memory is used instead, which copies more slowly");
                // SAFETY: the host's own type goes to the host's own function.
                return unsafe {
                    (host.ggml_backend_buft_alloc_buffer)((host.ggml_backend_cpu_buffer_type)(), bytes)
                };
            }
        };
        // SAFETY: the memory is aligned, and kept until the buffer is freed. In the layout that was measured, a
        // buffer starts with `free_buffer` and has its type at `type_word`.
        let buffer = unsafe {
            let buffer = (host.ggml_backend_cpu_buffer_from_ptr)(
                ptr::with_exposed_provenance_mut(memory.address()),
                bytes,
            );
            buffer.cast::<Word>().write(free_buffer as Word);
            buffer.cast::<Word>().add(allocator.type_word).write(buffer_type.cast());
            buffer
        };
        allocator.allocations.lock().insert(buffer.addr(), memory);
        buffer
    })
}

unsafe extern "C" fn free_buffer(buffer: *mut abi::Buffer) {
    guard((), || {
        // SAFETY: only buffers of a pinned type have this callback.
        let allocator =
            unsafe { Object::<Allocator>::state((ggml().functions.ggml_backend_buffer_get_type)(buffer)) };
        allocator.allocations.lock().remove(&buffer.addr());
    });
}
