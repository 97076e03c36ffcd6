//! The parts of ggml's C interface that are the same in every supported host.
//!
//! Fields and constants keep ggml's names, by which the tests hold them against real headers.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub const GGML_MAX_DIMS: usize = 4;
pub const GGML_MAX_SRC: usize = 10;
/// In bytes.
pub const GGML_MAX_OP_PARAMS: usize = 64;

pub const GGML_STATUS_ALLOC_FAILED: c_int = -2;
pub const GGML_STATUS_FAILED: c_int = -1;
pub const GGML_STATUS_SUCCESS: c_int = 0;
pub const GGML_STATUS_ABORTED: c_int = 1;

pub const GGML_LOG_LEVEL_WARN: c_uint = 3;
pub const GGML_LOG_LEVEL_ERROR: c_uint = 4;

pub const GGML_BACKEND_DEVICE_TYPE_CPU: c_uint = 0;
pub const GGML_BACKEND_DEVICE_TYPE_GPU: c_uint = 1;
pub const GGML_BACKEND_DEVICE_TYPE_IGPU: c_uint = 2;
pub const GGML_BACKEND_DEVICE_TYPE_ACCEL: c_uint = 3;

/// The only op whose number is the same in every host.
pub const GGML_OP_NONE: c_uint = 0;

pub const GGML_TENSOR_FLAG_OUTPUT: i32 = 2;
pub const GGML_TENSOR_FLAG_COMPUTE: i32 = 16;

pub const GGML_PREC_F32: i32 = 10;
pub const GGML_PREC_BF16: i32 = 15;
pub const GGML_PREC_F16: i32 = 20;
pub const GGML_PREC_Q8: i32 = 30;
pub const GGML_PREC_Q4: i32 = 40;

pub const GGML_HINT_SRC0_IS_HADAMARD: i32 = 1;

pub const GGML_ROPE_TYPE_NORMAL: i32 = 0;
pub const GGML_ROPE_TYPE_NEOX: i32 = 2;
pub const GGML_ROPE_TYPE_MROPE: i32 = 8;
pub const GGML_ROPE_TYPE_VISION: i32 = 24;
pub const GGML_ROPE_TYPE_IMROPE: i32 = 40;

/// Where a `ggml_cgraph` has its `uid`, from version 3 of the backend API on.
pub static GRAPH_UID_OFFSET: usize = 88;

/// The start of a `ggml_tensor`. What follows `name` moves with `GGML_MAX_NAME`, so a tensor is only ever
/// borrowed from the host, never made or copied.
#[repr(C)]
pub struct Tensor {
    pub type_: c_uint,
    pub buffer: *mut Buffer,
    pub ne: [i64; GGML_MAX_DIMS],
    pub nb: [usize; GGML_MAX_DIMS],
    pub op: c_uint,
    pub op_params: [i32; GGML_MAX_OP_PARAMS / size_of::<i32>()],
    pub flags: i32,
    pub src: [*mut Tensor; GGML_MAX_SRC],
    pub view_src: *mut Tensor,
    pub view_offs: usize,
    pub data: *mut c_void,
    pub name: [c_char; 0],
}

/// The start of a `ggml_cgraph`. A part of a graph has the counts and the set of the whole.
#[repr(C)]
pub struct Cgraph {
    pub size: c_int,
    pub n_nodes: c_int,
    pub n_leafs: c_int,
    pub nodes: *mut *mut Tensor,
    pub grads: *mut *mut Tensor,
    pub grad_accs: *mut *mut Tensor,
    pub leafs: *mut *mut Tensor,
    /// How often each tensor is a source, by its slot in the set.
    pub use_counts: *mut i32,
    pub visited_hash_set: HashSet,
}

/// `ggml_hash_set`.
#[repr(C)]
pub struct HashSet {
    pub size: usize,
    /// A bit for each slot.
    pub used: *mut u32,
    pub keys: *mut *mut Tensor,
}

/// `ggml_backend_dev_props`.
#[repr(C)]
pub struct DeviceProps {
    pub name: *const c_char,
    pub description: *const c_char,
    pub memory_free: usize,
    pub memory_total: usize,
    pub type_: c_uint,
    pub device_id: *const c_char,
    pub caps: DeviceCaps,
}

/// `ggml_backend_dev_caps`.
#[repr(C)]
pub struct DeviceCaps {
    pub async_: bool,
    pub host_buffer: bool,
    pub buffer_from_host_ptr: bool,
    pub events: bool,
    /// In hosts that predate it, this is padding at the end of [`DeviceProps`].
    pub mmap_support: bool,
}

/// `ggml_backend_event`.
#[repr(C)]
pub struct Event {
    pub device: *mut Device,
    pub context: *mut c_void,
}

macro_rules! opaque {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[repr(C)]
        pub struct $name([u8; 0]);
    )*};
}

opaque! {
    /// `ggml_backend_reg`. It and those below hold a table of callbacks, which a `Layout` describes.
    Registry;
    /// `ggml_backend_device`.
    Device;
    /// `ggml_backend`.
    Backend;
    /// `ggml_backend_buffer_type`.
    BufferType;
    /// `ggml_backend_buffer`.
    Buffer;
}
