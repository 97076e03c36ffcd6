//! A device's kernels for extension ops, and its executor.

use super::*;
use crate::ggml::abi::extensions::{
    ABI_VERSION, ExecutionContext, Executor, KERNEL_CAPTURE_SAFE, KernelDesc, Supports,
};
use crate::ggml::abi::{Backend, Cgraph, Device, c_string};
use crate::ggml::host::ExtensionOp;
use crate::ggml::host::extensions::UNKNOWN_REVISION;

/// A step of a model has more extension nodes than this, and a host's small test graphs have fewer.
const MANY_SINGLE_NODES: usize = 64;

/// Registers a kernel on `device` for `op`, the op of `node`. Returns whether the host accepted it.
pub fn register(device: *mut Device, node: Tensor, op: ExtensionOp, supports: Supports) -> bool {
    static REJECTED: Once = Once::new();
    let Some(register_kernel) = ggml().extensions.as_ref().and_then(|it| it.register_kernel) else {
        return false;
    };
    let name = c_string(&format!("gyre.{:p}", op.0));
    let desc = KernelDesc {
        abi_version: ABI_VERSION,
        name: name.as_ptr(),
        op: node.op_number(),
        custom_op: op.0.as_ptr(),
        priority: 0,
        supports,
        planning: [0; 4],
        execute,
        rest: [0; 16],
    };
    // The flag for reusable plans stays off: it has the host build a key of each graph, as the plan cache does already.
    // SAFETY: the host copies the descriptor and its name, and this library stays loaded.
    let is_registered = unsafe { register_kernel(device, &desc, KERNEL_CAPTURE_SAFE) };
    if !is_registered {
        REJECTED.call_once(|| log::warn!("{UNKNOWN_REVISION}"));
    }
    is_registered
}

/// The host calls this where it bypasses the executor, with the nodes between as graphs of their own.
unsafe extern "C" fn execute(
    context: *const ExecutionContext,
    nodes: *const *mut abi::Tensor,
    count: c_int,
    _state: *mut c_void,
    _user_data: *mut c_void,
) -> c_int {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    if CALLS.fetch_add(1, Ordering::Relaxed) == MANY_SINGLE_NODES {
        log::warn!(
            "the host hands over its INT8 ops one by one, which keeps gyre from fusing them; \
             an evaluation callback causes that, and so may a host that is newer than this gyre"
        );
    }
    // SAFETY: the context names a backend of the device for which the kernel was registered, and the host lends the
    // nodes as it does a graph's.
    unsafe { backend::compute_nodes((*context).backend, nodes, count, ptr::null_mut()) }
}

/// What hosts know as `ggml_ext_graph_executor_v1`. It runs a split as any other graph, and so needs no state but
/// the backend.
pub unsafe extern "C" fn executor(_backend: *mut Backend) -> *const Executor {
    unsafe extern "C" fn create(backend: *mut Backend) -> *mut c_void {
        backend.cast()
    }

    unsafe extern "C" fn compute(
        backend: *mut c_void,
        graph: *mut Cgraph,
        _: *const c_void,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: the state is what `create` gave for one of our backends, and the host lends the graph.
        unsafe { backend::graph_compute(backend.cast(), graph) }
    }

    unsafe extern "C" fn destroy(_backend: *mut c_void) {}

    &Executor { create, compute, destroy }
}
