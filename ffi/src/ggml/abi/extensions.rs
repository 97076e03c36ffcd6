//! The C interface of operator extensions. No package has its header, so the offsets are asserted here.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;

use super::{Backend, Cgraph, Device, Tensor};

/// The only version that there has been, although the interface has grown under it.
pub const ABI_VERSION: c_int = 1;

/// Lets the host skip a kernel's `execute`, which is what makes it use the backend's [`Executor`].
pub const KERNEL_CAPTURE_SAFE: u32 = 1;

/// The words of a node's parameters that are ggml's own: a callback, a task count, padding and the op.
pub const HEADER_WORDS: usize = 6;
/// The one of them that holds whatever was on the host's stack.
pub const PADDING_WORD: usize = 3;
/// An op whose attributes may end in such a word too.
pub const FOUR_BIT_LINEAR: &str = "sd.linear_w4_convrot.v1";
/// That word. Where it is no padding, it says only what the number of sources does.
pub const FOUR_BIT_PADDING_WORD: usize = HEADER_WORDS + 7;

/// `ggml_ext_op_get`, which gives null for any node but an extension's.
pub type GetOp = unsafe extern "C" fn(*const Tensor) -> *const OpDefinition;
/// `ggml_ext_register_kernel_ex`, which copies the descriptor.
pub type RegisterKernel = unsafe extern "C" fn(*mut Device, *const KernelDesc, u32) -> bool;
/// A kernel's `supports_op`. The last argument is its `user_data`.
pub type Supports = unsafe extern "C" fn(*mut Device, *const Tensor, *mut c_void) -> bool;

/// The start of `ggml_ext_op`, which is private to ggml, as libstdc++ lays it out: a string that owns the name, and a
/// `ggml_ext_op_desc` that points at it.
#[repr(C)]
pub struct OpDefinition {
    pub owned_name: *const c_char,
    pub rest_of_string: [usize; 3],
    pub abi_version: c_int,
    pub name: *const c_char,
    pub attributes_size: usize,
}

/// `ggml_ext_kernel_desc`.
#[repr(C)]
pub struct KernelDesc {
    pub abi_version: c_int,
    pub name: *const c_char,
    pub op: c_uint,
    pub custom_op: *const OpDefinition,
    pub priority: c_int,
    pub supports: Supports,
    /// `preferred`, `match`, `optimize` and `prepare`, left null.
    pub planning: [usize; 4],
    pub execute: unsafe extern "C" fn(
        *const ExecutionContext,
        *const *mut Tensor,
        c_int,
        *mut c_void,
        *mut c_void,
    ) -> c_int,
    /// `destroy` and `user_data`, and room for fields that a later host appends, all left null.
    pub rest: [usize; 16],
}

const _: () = assert!(offset_of!(KernelDesc, supports) == 40 && offset_of!(KernelDesc, execute) == 80);

/// The start of `ggml_ext_execution_context`.
#[repr(C)]
pub struct ExecutionContext {
    pub abi_version: c_int,
    pub backend: *mut Backend,
}

/// `ggml_ext_graph_executor`, through which a backend takes a whole split.
#[repr(C)]
pub struct Executor {
    /// Gives the state for the other two. It is also called for splits that are only measured.
    pub create: unsafe extern "C" fn(*mut Backend) -> *mut c_void,
    /// The last two arguments are a callback that would run the split piece by piece, and its data.
    pub compute: unsafe extern "C" fn(*mut c_void, *mut Cgraph, *const c_void, *mut c_void) -> c_int,
    pub destroy: unsafe extern "C" fn(*mut c_void),
}

/// What a host finds under the name `ggml_ext_graph_executor_v1`.
pub type GetExecutor = unsafe extern "C" fn(*mut Backend) -> *const Executor;
