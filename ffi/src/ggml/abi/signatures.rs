//! The functions that cross between the host and the plugin, under ggml's names.
//!
//! The tests compile this file against each pinned host's own types, so it names nothing but those in `types`.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::types::{Backend, Buffer, BufferType, Cgraph, Device, DeviceProps, Event, Registry, Tensor};

/// A set of callbacks, to be laid out in whatever order the host has its slots.
pub trait Callbacks {
    /// The address for the slot of this name. Slots that we leave empty hold null.
    fn slot(&self, name: &str) -> *const c_void;
}

/// The slots of both sets.
impl<A: Callbacks, B: Callbacks> Callbacks for (A, B) {
    fn slot(&self, name: &str) -> *const c_void {
        Some(self.0.slot(name)).filter(|slot| !slot.is_null()).unwrap_or_else(|| self.1.slot(name))
    }
}

macro_rules! callbacks {
    ($($(#[$doc:meta])* struct $table:ident { $($slot:ident: fn($($argument:ty),*) $(-> $result:ty)?,)* })*) => {$(
        $(#[$doc])*
        pub struct $table {
            $(pub $slot: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Callbacks for $table {
            fn slot(&self, name: &str) -> *const c_void {
                match name {
                    $(stringify!($slot) => self.$slot as *const c_void,)*
                    _ => std::ptr::null(),
                }
            }
        }
    )*};
}

callbacks! {
    /// What we fill of `ggml_backend_reg_i`.
    struct RegistryCallbacks {
        get_name: fn(*mut Registry) -> *const c_char,
        get_device_count: fn(*mut Registry) -> usize,
        get_device: fn(*mut Registry, usize) -> *mut Device,
        get_proc_address: fn(*mut Registry, *const c_char) -> *mut c_void,
    }

    /// What we fill of `ggml_backend_device_i`.
    struct DeviceCallbacks {
        get_name: fn(*mut Device) -> *const c_char,
        get_description: fn(*mut Device) -> *const c_char,
        get_memory: fn(*mut Device, *mut usize, *mut usize),
        get_type: fn(*mut Device) -> c_uint,
        get_props: fn(*mut Device, *mut DeviceProps),
        init_backend: fn(*mut Device, *const c_char) -> *mut Backend,
        get_buffer_type: fn(*mut Device) -> *mut BufferType,
        get_host_buffer_type: fn(*mut Device) -> *mut BufferType,
        buffer_from_host_ptr: fn(*mut Device, *mut c_void, usize, usize) -> *mut Buffer,
        supports_op: fn(*mut Device, *const Tensor) -> bool,
        supports_buft: fn(*mut Device, *mut BufferType) -> bool,
        offload_op: fn(*mut Device, *const Tensor) -> bool,
        event_new: fn(*mut Device) -> *mut Event,
        event_free: fn(*mut Device, *mut Event),
        event_synchronize: fn(*mut Device, *mut Event),
    }

    /// What we fill of `ggml_backend_i`.
    struct BackendCallbacks {
        get_name: fn(*mut Backend) -> *const c_char,
        free: fn(*mut Backend),
        graph_compute: fn(*mut Backend, *mut Cgraph) -> c_int,
    }

    /// The one slot whose type differs between hosts. Newer ones pass a third argument, which C lets us ignore.
    struct SplitCallbacks {
        graph_optimize: fn(*mut Backend, *mut Cgraph),
    }

    /// What we also fill of `ggml_backend_i` for a device that works in the background.
    struct AsyncCallbacks {
        set_tensor_async: fn(*mut Backend, *mut Tensor, *const c_void, usize, usize),
        get_tensor_async: fn(*mut Backend, *const Tensor, *mut c_void, usize, usize),
        cpy_tensor_async: fn(*mut Backend, *mut Backend, *const Tensor, *mut Tensor) -> bool,
        synchronize: fn(*mut Backend),
        event_record: fn(*mut Backend, *mut Event),
        event_wait: fn(*mut Backend, *mut Event),
    }

    /// What we fill of `ggml_backend_buffer_type_i`.
    struct BufferTypeCallbacks {
        get_name: fn(*mut BufferType) -> *const c_char,
        alloc_buffer: fn(*mut BufferType, usize) -> *mut Buffer,
        get_alignment: fn(*mut BufferType) -> usize,
        is_host: fn(*mut BufferType) -> bool,
    }

    /// What we fill of `ggml_backend_buffer_i`.
    struct BufferCallbacks {
        free_buffer: fn(*mut Buffer),
        get_base: fn(*mut Buffer) -> *mut c_void,
        memset_tensor: fn(*mut Buffer, *mut Tensor, u8, usize, usize),
        set_tensor: fn(*mut Buffer, *mut Tensor, *const c_void, usize, usize),
        get_tensor: fn(*mut Buffer, *const Tensor, *mut c_void, usize, usize),
        clear: fn(*mut Buffer, u8),
    }
}

/// `ggml_backend_set_n_threads_t`.
pub type SetThreads = unsafe extern "C" fn(*mut Backend, c_int);

/// `ggml_abort_callback`.
pub type AbortCallback = Option<unsafe extern "C" fn(*mut c_void) -> bool>;

/// `ggml_backend_set_abort_callback_t`.
pub type SetAbortCallback = unsafe extern "C" fn(*mut Backend, AbortCallback, *mut c_void);

macro_rules! host_functions {
    ($($name:ident: $signature:ty,)*) => {
        /// The host's functions that the plugin calls.
        pub struct HostFunctions {
            $(pub $name: $signature,)*
        }

        impl HostFunctions {
            /// Looks every function up, or names the first that is missing.
            ///
            /// # Safety
            /// `find` gives the address of ggml's function of that name, which stays loaded.
            pub unsafe fn resolve(find: impl Fn(&str) -> Option<*mut c_void>) -> Result<Self, &'static str> {
                Ok(Self {$(
                    $name: {
                        let address = find(stringify!($name)).ok_or(stringify!($name))?;
                        // SAFETY: the caller vouches for the address, and the header tests for the type.
                        unsafe { std::mem::transmute::<*mut c_void, $signature>(address) }
                    },
                )*})
            }
        }
    };
}

host_functions! {
    ggml_op_name: unsafe extern "C" fn(c_uint) -> *const c_char,
    ggml_op_desc: unsafe extern "C" fn(*const Tensor) -> *const c_char,
    ggml_type_name: unsafe extern "C" fn(c_uint) -> *const c_char,
    ggml_nbytes: unsafe extern "C" fn(*const Tensor) -> usize,
    ggml_tensor_overhead: unsafe extern "C" fn() -> usize,
    ggml_graph_n_nodes: unsafe extern "C" fn(*mut Cgraph) -> c_int,
    ggml_graph_nodes: unsafe extern "C" fn(*mut Cgraph) -> *mut *mut Tensor,
    ggml_log_internal: unsafe extern "C" fn(c_uint, *const c_char, ...),
    ggml_backend_cpu_buffer_type: unsafe extern "C" fn() -> *mut BufferType,
    ggml_backend_cpu_buffer_from_ptr: unsafe extern "C" fn(*mut c_void, usize) -> *mut Buffer,
    ggml_backend_buft_alloc_buffer: unsafe extern "C" fn(*mut BufferType, usize) -> *mut Buffer,
    ggml_backend_buft_is_host: unsafe extern "C" fn(*mut BufferType) -> bool,
    ggml_backend_buffer_get_type: unsafe extern "C" fn(*mut Buffer) -> *mut BufferType,
    ggml_backend_buffer_free: unsafe extern "C" fn(*mut Buffer),
    ggml_backend_dev_by_type: unsafe extern "C" fn(c_uint) -> *mut Device,
    ggml_backend_dev_backend_reg: unsafe extern "C" fn(*mut Device) -> *mut Registry,
    ggml_backend_dev_init: unsafe extern "C" fn(*mut Device, *const c_char) -> *mut Backend,
    ggml_backend_free: unsafe extern "C" fn(*mut Backend),
    ggml_backend_dev_supports_op: unsafe extern "C" fn(*mut Device, *const Tensor) -> bool,
    ggml_backend_graph_compute: unsafe extern "C" fn(*mut Backend, *mut Cgraph) -> c_int,
    ggml_backend_tensor_get: unsafe extern "C" fn(*const Tensor, *mut c_void, usize, usize),
    ggml_backend_tensor_set: unsafe extern "C" fn(*mut Tensor, *const c_void, usize, usize),
}
