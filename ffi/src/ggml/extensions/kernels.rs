//! A device's kernels for extension ops, and its executor.
//!
//! The host asks a device about an extension's node only through a kernel that is registered for that very op, and
//! it has no list of its ops. So they are learnt from the sources of the ordinary nodes that it does ask about. That
//! is early enough: the host measures a copy of each new graph before it places the graph itself.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use super::abi::{ABI_VERSION, ExecutionContext, Executor, KERNEL_CAPTURE_SAFE, KernelDesc};
use super::{ExtensionOp, UNKNOWN_REVISION};
use crate::ggml::abi::{Backend, Cgraph, Device};
use crate::ggml::host::ggml;
use crate::ggml::object::c_string;
use crate::ggml::tensor::Tensor;
use crate::ggml::{abi, backend, device};

/// How many extension nodes are looked at above one ordinary node. A layer is two.
const MAX_NODES_ABOVE: usize = 64;

/// A step of a model has more extension nodes than this, and a host's small trials have fewer.
const MANY_SINGLE_NODES: usize = 64;

/// The ops that one device has heard of, and whether the host took its kernel for each.
#[derive(Default)]
pub struct Kernels(Mutex<HashMap<ExtensionOp, bool>>);

impl Kernels {
    fn ops(&self) -> MutexGuard<'_, HashMap<ExtensionOp, bool>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Registers a kernel on `device` for the op of each extension node that `node` reads, directly or through others.
    /// Ops that gyre lacks get one too, so that the device can stage them.
    pub fn learn(&self, device: *mut Device, node: Tensor) {
        if ggml().extensions.is_none() {
            return;
        }
        let mut found: Vec<_> = extension_sources(node).collect();
        for index in 0..MAX_NODES_ABOVE {
            let Some(&(source, op)) = found.get(index) else { break };
            self.ops().entry(op).or_insert_with(|| register(device, source, op));
            found.extend(extension_sources(source));
        }
    }

    /// Whether the host lets the device answer for `node`.
    pub fn cover(&self, node: Tensor) -> bool {
        node.extension().is_none_or(|op| self.ops().get(&op) == Some(&true))
    }
}

fn extension_sources(node: Tensor<'_>) -> impl Iterator<Item = (Tensor<'_>, ExtensionOp)> {
    node.sources().map(Tensor::owner).filter_map(|source| Some((source, source.extension()?)))
}

fn register(device: *mut Device, node: Tensor, op: ExtensionOp) -> bool {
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

unsafe extern "C" fn supports(
    device: *mut Device,
    node: *const abi::Tensor,
    _user_data: *mut c_void,
) -> bool {
    // SAFETY: the host passes the device for which the kernel was registered, and lends the node.
    unsafe { device::supports_op(device, node) }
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
