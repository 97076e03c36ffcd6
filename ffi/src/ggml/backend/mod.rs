//! `ggml_backend`: a queue on a device.

mod background;

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gyre_graph::{Error, Queue, Step};

use super::abi::{
    self, GGML_STATUS_ABORTED, GGML_STATUS_ALLOC_FAILED, GGML_STATUS_FAILED, GGML_STATUS_SUCCESS,
};
use super::device::Offer;
use super::host::ggml;
use super::object::{Object, fields};
use super::signatures::{AbortCallback, BackendCallbacks};
use super::tensor::Tensor;
use super::{plan_cache, split};
use crate::guard::guard;

/// Tells our backends from the host's own.
static GUID: [u8; 16] = *b"gyre ggml plugin";

/// About one layer. Asking after every step would make the CPU's threads meet the caller each time.
const STEPS_BETWEEN_ABORT_CHECKS: usize = 16;

const CALLBACKS: BackendCallbacks = BackendCallbacks { get_name, free, graph_compute };

struct Backend {
    owner: *mut abi::Device,
    offer: &'static Offer,
    state: Mutex<State>,
}

struct State {
    queue: Box<dyn Queue>,
    /// The last graph's key, kept for its capacity.
    key: Vec<usize>,
    /// The host's way to ask for a stop, and its argument.
    abort: (AbortCallback, *mut c_void),
    /// A failure in a callback that returns no status. The next graph fails in its place.
    unreported: Option<Error>,
}

/// Opens a backend on the device `owner`, whose state is `offer`.
pub fn create(owner: *mut abi::Device, offer: &'static Offer) -> Result<*mut abi::Backend, Error> {
    let queue = offer.device.open_queue()?;
    let state =
        Mutex::new(State { queue, key: Vec::new(), abort: (None, ptr::null_mut()), unreported: None });
    let (before, slots, after) = ([GUID.as_ptr().cast()], offer.layout.backend, [owner.cast_const().cast()]);
    let fields = match offer.memory.is_host() {
        true => fields(&before, slots, &CALLBACKS, &after),
        false => fields(&before, slots, &(CALLBACKS, background::CALLBACKS), &after),
    };
    Ok(Object::create(|_| (fields, Backend { owner, offer, state })))
}

impl Backend {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts `nodes`, and gives ggml's status for a success or an abort.
    ///
    /// # Safety
    /// The nodes' memory is valid, and nothing else touches it, until the queue has run them.
    unsafe fn compute(&self, nodes: &[Tensor]) -> Result<c_int, Error> {
        let state = &mut *self.state();
        state.unreported.take().map_or(Ok(()), Err)?;
        // SAFETY: the caller's promise.
        let steps = unsafe { self.steps(nodes, &mut state.key) }?;
        if log::log_enabled!(log::Level::Debug) {
            for plan in steps.iter().map(|step| step.plan()) {
                log::debug!("{} runs {} by {}", self.offer, plan.signature(), plan.route());
            }
        }
        let (callback, argument) = state.abort;
        for part in steps.chunks(callback.map_or(usize::MAX, |_| STEPS_BETWEEN_ABORT_CHECKS)) {
            // SAFETY: the host gave the two together, to be called while a graph runs.
            if callback.is_some_and(|wants_stop| unsafe { wants_stop(argument) }) {
                return Ok(GGML_STATUS_ABORTED);
            }
            state.queue.run(part)?;
        }
        Ok(GGML_STATUS_SUCCESS)
    }

    /// # Safety
    /// As for [`Self::compute`].
    unsafe fn steps(&self, nodes: &[Tensor], key: &mut Vec<usize>) -> Result<Arc<[Step]>, Error> {
        let Offer { device, memory, plans, .. } = self.offer;
        plan_cache::write_key(nodes, key);
        if let Some(steps) = plans.get(key) {
            return Ok(steps);
        }
        log::debug!("{} translates a graph of {} nodes", self.offer, nodes.len());
        // SAFETY: the caller's promise. The steps run again only for a graph in the very same memory.
        let steps: Arc<[Step]> = unsafe { split::steps(nodes, &**device, memory) }?.into();
        plans.insert(key, steps.clone());
        Ok(steps)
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
        // SAFETY: the host passes the backend in which it found this callback, and lends the graph and its
        // tensors for the call, and their memory until it synchronizes.
        let (backend, outcome) = unsafe {
            let backend = Object::<Backend>::state(backend);
            let (first, count) = ((host.ggml_graph_nodes)(graph), (host.ggml_graph_n_nodes)(graph));
            let mut nodes: Vec<_> =
                (0..count as isize).filter_map(|index| Tensor::new(*first.offset(index))).collect();
            split::drop_unmarked(&mut nodes);
            (backend, backend.compute(&nodes))
        };
        match outcome.inspect_err(|error| log::error!("{} failed: {error}", backend.offer)) {
            Ok(status) => status,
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
            unsafe { Object::<Backend>::state(backend) }.state().queue.set_threads(threads);
        }
    });
}

/// What hosts know as `ggml_backend_set_abort_callback`.
pub unsafe extern "C" fn set_abort_callback(
    backend: *mut abi::Backend,
    callback: AbortCallback,
    argument: *mut c_void,
) {
    // SAFETY: the host passes a backend of the registry that gave it this function.
    guard((), || unsafe { Object::<Backend>::state(backend) }.state().abort = (callback, argument));
}
