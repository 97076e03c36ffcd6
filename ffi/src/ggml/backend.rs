//! `ggml_backend`: a queue on a device.

use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gyre_graph::{Error, Queue};

use super::abi::{self, GGML_STATUS_ALLOC_FAILED, GGML_STATUS_FAILED, GGML_STATUS_SUCCESS};
use super::device::Offer;
use super::host::ggml;
use super::object::{Object, fields};
use super::signatures::BackendCallbacks;
use super::split;
use super::tensor::Tensor;
use crate::guard::guard;

/// Tells our backends from the host's own.
static GUID: [u8; 16] = *b"gyre ggml plugin";

const CALLBACKS: BackendCallbacks = BackendCallbacks { get_name, free, graph_compute };

struct Backend {
    offer: &'static Offer,
    queue: Mutex<Box<dyn Queue>>,
}

/// Opens a backend on the device `owner`, whose state is `offer`.
pub fn create(owner: *mut abi::Device, offer: &'static Offer) -> Result<*mut abi::Backend, Error> {
    let backend = Backend { offer, queue: Mutex::new(offer.device.open_queue()?) };
    let fields = fields(&[GUID.as_ptr().cast()], offer.layout.backend, &CALLBACKS, &[owner.cast()]);
    Ok(Object::create(|_| (fields, backend)))
}

impl Backend {
    fn queue(&self) -> MutexGuard<'_, Box<dyn Queue>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `nodes` to their end: ggml's `synchronize` could not report a failure.
    ///
    /// # Safety
    /// The nodes' memory is valid, and nothing else touches it, during the call.
    unsafe fn compute(&self, nodes: &[Tensor]) -> Result<(), Error> {
        // SAFETY: the caller's promise; the steps end, and are dropped, within this call.
        let steps = unsafe { split::steps(nodes, &*self.offer.device, &self.offer.memory) }?;
        if steps.is_empty() {
            return Ok(());
        }
        for plan in steps.iter().map(|step| step.plan()) {
            log::debug!("{} runs {} by {}", self.offer, plan.signature(), plan.route());
        }
        let mut queue = self.queue();
        let started = queue.run(&steps);
        started.and(queue.synchronize())
    }
}

unsafe extern "C" fn get_name(backend: *mut abi::Backend) -> *const c_char {
    // SAFETY: the host passes the backend in which it found this callback.
    guard(ptr::null(), || unsafe { Object::<Backend>::state(backend) }.offer.name.as_ptr())
}

unsafe extern "C" fn free(backend: *mut abi::Backend) {
    // SAFETY: the host passes the backend in which it found this callback, for the last time.
    guard((), || unsafe { Object::<Backend>::destroy(backend) });
}

unsafe extern "C" fn graph_compute(backend: *mut abi::Backend, graph: *mut abi::Cgraph) -> c_int {
    guard(GGML_STATUS_FAILED, || {
        let host = &ggml().functions;
        // SAFETY: the host passes the backend in which it found this callback, and lends the graph, its
        // tensors and their memory for the call.
        let (backend, outcome) = unsafe {
            let backend = Object::<Backend>::state(backend);
            let (first, count) = ((host.ggml_graph_nodes)(graph), (host.ggml_graph_n_nodes)(graph));
            let nodes: Vec<_> =
                (0..count as isize).filter_map(|index| Tensor::new(*first.offset(index))).collect();
            (backend, backend.compute(&nodes))
        };
        match outcome.inspect_err(|error| log::error!("{} failed: {error}", backend.offer)) {
            Ok(()) => GGML_STATUS_SUCCESS,
            Err(Error::OutOfMemory { .. }) => GGML_STATUS_ALLOC_FAILED,
            Err(_) => GGML_STATUS_FAILED,
        }
    })
}

/// What hosts know as `ggml_backend_set_n_threads`.
pub unsafe extern "C" fn set_threads(backend: *mut abi::Backend, threads: c_int) {
    guard((), || {
        if let Ok(threads @ 1..) = usize::try_from(threads) {
            // SAFETY: the host passes a backend of the registry that gave it this function.
            unsafe { Object::<Backend>::state(backend) }.queue().set_threads(threads);
        }
    });
}
