//! `ggml_backend_device`: one of gyre's devices, as the host sees it.

use std::ffi::c_uint;

use super::*;
use crate::ggml::abi::{
    DeviceCallbacks, DeviceCaps, DeviceProps, GGML_BACKEND_DEVICE_TYPE_ACCEL, GGML_BACKEND_DEVICE_TYPE_GPU,
    GGML_BACKEND_DEVICE_TYPE_IGPU,
};

const CALLBACKS: DeviceCallbacks = DeviceCallbacks {
    get_name,
    get_description,
    get_memory,
    get_type,
    get_props,
    init_backend,
    get_buffer_type,
    get_host_buffer_type,
    buffer_from_host_ptr,
    supports_op,
    supports_buft,
    offload_op,
    event_new,
    event_free: event::free,
    event_synchronize: event::synchronize,
};

/// Makes a device of `registry`. `context` gets the address by which the host will know it.
pub fn create(
    registry: *mut abi::Registry,
    context: impl FnOnce(*mut abi::Device) -> DeviceContext,
) -> *mut abi::Device {
    Object::create(|this| (fields(&[], layout::DEVICE, &CALLBACKS, &[registry.cast()]), context(this)))
}

impl DeviceContext {
    /// llama.cpp gives whole layers to an integrated GPU, but only stray ops to an accelerator.
    ///
    /// It also neither uses nor queries an integrated GPU while it has another, unless that one is named. As a
    /// second discrete GPU, ours would be skipped only if both spelled the card's id alike, and only after a query
    /// of its memory had made a context there.
    fn device_type(&self) -> c_uint {
        if self.is_convrot_only {
            GGML_BACKEND_DEVICE_TYPE_ACCEL
        } else if self.memory.is_host() || self.is_secondary {
            GGML_BACKEND_DEVICE_TYPE_IGPU
        } else {
            GGML_BACKEND_DEVICE_TYPE_GPU
        }
    }

    /// Free and total bytes. Zeros tell the host that there is nothing to report.
    fn capacity(&self) -> (usize, usize) {
        let memory = self.device.memory().inspect_err(|error| log::error!("{error}"));
        memory.map_or((0, 0), |memory| (memory.free, memory.total))
    }

    fn properties(&self) -> DeviceProps {
        let (memory_free, memory_total) = self.capacity();
        let is_gpu = !self.memory.is_host();
        DeviceProps {
            name: self.name.as_ptr(),
            description: self.description.as_ptr(),
            memory_free,
            memory_total,
            type_: self.device_type(),
            device_id: self.pci_id.as_ref().map_or(ptr::null(), |id| id.as_ptr()),
            caps: DeviceCaps {
                async_: is_gpu,
                host_buffer: is_gpu,
                // stable-diffusion.cpp takes this as permission to pass plain CPU buffers.
                buffer_from_host_ptr: !self.memory.has_own_buffers(),
                events: is_gpu,
                // A mapped file would be in memory twice, where the device copies it within the same memory.
                mmap_support: is_gpu && !self.device.is_integrated() || !self.memory.has_own_buffers(),
            },
        }
    }
}

/// Runs a callback's body on its device's state, behind the guard.
///
/// # Safety
/// `device` came from [`create`], as any that the host finds these callbacks in did.
unsafe fn with<T>(
    device: *mut abi::Device,
    fallback: T,
    body: impl FnOnce(&'static DeviceContext) -> T,
) -> T {
    // SAFETY: the caller's promise; devices are never destroyed.
    guard(fallback, || body(unsafe { Object::state(device) }))
}

unsafe extern "C" fn get_name(device: *mut abi::Device) -> *const c_char {
    // SAFETY: the device is ours.
    unsafe { with(device, ptr::null(), |context| context.name.as_ptr()) }
}

unsafe extern "C" fn get_description(device: *mut abi::Device) -> *const c_char {
    // SAFETY: the device is ours.
    unsafe { with(device, ptr::null(), |context| context.description.as_ptr()) }
}

unsafe extern "C" fn get_memory(device: *mut abi::Device, free: *mut usize, total: *mut usize) {
    // SAFETY: the device is ours, and the host gives room for both answers.
    unsafe { (*free, *total) = with(device, (0, 0), DeviceContext::capacity) }
}

unsafe extern "C" fn get_type(device: *mut abi::Device) -> c_uint {
    // SAFETY: the device is ours.
    unsafe { with(device, GGML_BACKEND_DEVICE_TYPE_GPU, DeviceContext::device_type) }
}

unsafe extern "C" fn get_props(device: *mut abi::Device, properties: *mut DeviceProps) {
    // SAFETY: the device is ours, and the struct has the same size in every supported host.
    unsafe { with(device, (), |context| properties.write(context.properties())) }
}

unsafe extern "C" fn init_backend(device: *mut abi::Device, _parameters: *const c_char) -> *mut abi::Backend {
    let open = |context| {
        let backend = backend::create(device, context);
        backend.inspect_err(|error| log::error!("{context} cannot start: {error}")).unwrap_or_default()
    };
    // SAFETY: the device is ours.
    unsafe { with(device, ptr::null_mut(), open) }
}

unsafe extern "C" fn get_buffer_type(device: *mut abi::Device) -> *mut abi::BufferType {
    // SAFETY: the device is ours.
    unsafe { with(device, ptr::null_mut(), |context| context.memory.buffer_type()) }
}

unsafe extern "C" fn get_host_buffer_type(device: *mut abi::Device) -> *mut abi::BufferType {
    // SAFETY: the device is ours.
    unsafe { with(device, ptr::null_mut(), |context| context.memory.pinned_type()) }
}

unsafe extern "C" fn buffer_from_host_ptr(
    device: *mut abi::Device,
    start: *mut c_void,
    bytes: usize,
    _largest_tensor: usize,
) -> *mut abi::Buffer {
    // SAFETY: the device is ours, and the host's own memory goes to the host's own function.
    unsafe {
        with(device, ptr::null_mut(), |context| {
            let wrap = ggml().functions.ggml_backend_cpu_buffer_from_ptr;
            if context.memory.has_own_buffers() { ptr::null_mut() } else { wrap(start, bytes) }
        })
    }
}

unsafe extern "C" fn supports_op(device: *mut abi::Device, node: *const abi::Tensor) -> bool {
    // SAFETY: the host lends the node for the call.
    let Some(node) = (unsafe { Tensor::new(node) }) else { return false };
    let check = |context: &DeviceContext| {
        split::observe(node);
        host_fallback::note_support_query();
        context
            .extension_ops
            .learn(node, |source, op| extension_kernels::register(device, source, op, supports_extension));
        context.supports(node)
    };
    // SAFETY: the device is ours.
    unsafe { with(device, false, check) }
}

unsafe extern "C" fn supports_extension(
    device: *mut abi::Device,
    node: *const abi::Tensor,
    _: *mut c_void,
) -> bool {
    // SAFETY: the host passes the device for which the kernel was registered, and lends the node.
    unsafe { supports_op(device, node) }
}

unsafe extern "C" fn supports_buft(device: *mut abi::Device, buffer_type: *mut abi::BufferType) -> bool {
    // SAFETY: the device is ours, and the buffer type is one of the host's.
    unsafe { with(device, false, |context| context.memory.reaches(buffer_type)) }
}

unsafe extern "C" fn offload_op(device: *mut abi::Device, node: *const abi::Tensor) -> bool {
    // SAFETY: the device is ours, and the host lends the node for the call.
    unsafe {
        with(device, false, |context| Tensor::new(node).is_some_and(|node| context.should_offload(node)))
    }
}

unsafe extern "C" fn event_new(device: *mut abi::Device) -> *mut abi::Event {
    let create = |context: &DeviceContext| {
        let made = (!context.memory.is_host()).then(|| context.device.create_event());
        let made = made.and_then(|made| made.inspect_err(|error| log::error!("{error}")).ok());
        made.map_or(ptr::null_mut(), |made| event::create(device, made))
    };
    // SAFETY: the device is ours.
    unsafe { with(device, ptr::null_mut(), create) }
}
