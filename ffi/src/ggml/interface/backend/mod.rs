//! `ggml_backend`: a queue on a device.

mod asynchronous;
mod inputs;

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use gyre_graph::{Error, Queue, Step, Workspace};
use gyre_ops::Refusal;

use self::inputs::InputCopies;
use crate::ggml::abi::object::{Object, fields};
use crate::ggml::abi::signatures::{AbortCallback, BackendCallbacks, SplitCallbacks};
use crate::ggml::abi::{
    self, GGML_STATUS_ABORTED, GGML_STATUS_ALLOC_FAILED, GGML_STATUS_FAILED, GGML_STATUS_SUCCESS,
};
use crate::ggml::execute::in_place::Mender;
use crate::ggml::execute::{cross_device, host_fallback, split};
use crate::ggml::host::cpu_backend::HostCpu;
use crate::ggml::host::liveness::Uses;
use crate::ggml::host::tensor::Tensor;
use crate::ggml::host::{ggml, logger};
use crate::ggml::memory::plan_cache;
use crate::ggml::support::Offer;
use crate::guard::guard;
use crate::sync::Mutex;

/// Tells our backends from the host's own.
static GUID: [u8; 16] = *b"gyre ggml plugin";

/// About one layer. Asking after every step would make the CPU's threads meet the caller each time.
const STEPS_BETWEEN_ABORT_CHECKS: usize = 16;

const CALLBACKS: (BackendCallbacks, SplitCallbacks) =
    (BackendCallbacks { get_name, free, graph_compute }, SplitCallbacks { graph_optimize });

struct Backend {
    owner: *mut abi::Device,
    offer: &'static Offer,
    state: Mutex<State>,
}

struct State {
    queue: Box<dyn Queue>,
    workspace: Workspace,
    input_copies: InputCopies,
    mender: Mender,
    /// The last graph's key, kept for its capacity.
    key: Vec<usize>,
    /// Whether equal numbers have meant equal graphs so far, and the device gains by knowing it early.
    trusts_serials: bool,
    /// The host's way to ask for a stop, and its argument.
    abort: (AbortCallback, *mut c_void),
    /// A failure in a callback that returns no status. The next graph fails in its place.
    unreported: Option<Error>,
    /// Whether the host has split a graph for it, and whether it has run one.
    has_planned: bool,
    has_run: bool,
    /// Opened for the first node that is staged.
    host_cpu: Option<HostCpu>,
    /// How many threads that may use.
    staging_threads: usize,
}

/// Opens a backend on the device `owner`, whose state is `offer`.
pub fn create(owner: *mut abi::Device, offer: &'static Offer) -> Result<*mut abi::Backend, Error> {
    let queue = gyre_graph::observer::open_queue(&offer.device)?;
    let state = Mutex::new(State {
        queue,
        workspace: Workspace::default(),
        input_copies: InputCopies::default(),
        mender: Mender::default(),
        key: Vec::new(),
        trusts_serials: !offer.memory.is_host(),
        abort: (None, ptr::null_mut()),
        unreported: None,
        has_planned: false,
        has_run: false,
        host_cpu: None,
        staging_threads: offer.threads,
    });
    let (before, slots, after) = ([GUID.as_ptr().cast()], offer.layout.backend, [owner.cast_const().cast()]);
    let fields = match offer.memory.is_host() {
        true => fields(&before, slots, &CALLBACKS, &after),
        false => fields(&before, slots, &(CALLBACKS, asynchronous::CALLBACKS), &after),
    };
    Ok(Object::create(|_| (fields, Backend { owner, offer, state })))
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.offer.plans.forget_backend(ptr::from_ref(self).addr());
        if matches!(*self.state.lock(), State { has_planned: true, has_run: false, .. }) {
            logger::end_dry_run();
        }
    }
}

impl Backend {
    /// Starts `nodes`, and gives ggml's status for a success or an abort. `serial` is the host's number for them,
    /// or zero.
    ///
    /// # Safety
    /// The nodes' memory is valid, and nothing else touches it, until the queue has run them.
    unsafe fn compute(
        &self,
        state: &mut State,
        nodes: &[Tensor],
        uses: Uses,
        serial: u64,
    ) -> Result<c_int, Error> {
        let Offer { device, memory, plans, .. } = self.offer;
        state.has_run = true;
        logger::resume();
        state.input_copies.clear();
        state.unreported.take().map_or(Ok(()), Err)?;
        // A card starts on a graph that it knows by its number, and the key is checked while it works.
        let identity = ptr::from_ref(self).addr();
        let known = plans.get_by_serial(identity, serial).filter(|_| state.trusts_serials);
        let started = known.as_ref().map(|entry| self.start(state, &entry.steps, false)).transpose()?;
        plan_cache::write_key(identity, nodes, uses, &mut state.key);
        if let (Some(entry), Some(status)) = (known, started) {
            state.trusts_serials = entry.has_key(&state.key);
            let edited = || Error::Misuse("the host edited a graph after its scheduler had split it".into());
            return state.trusts_serials.then_some(status).ok_or_else(edited);
        }
        let (entry, is_new) = match plans.get(&state.key) {
            Some(entry) => (entry, false),
            None if nodes.iter().any(|&node| self.runs_alone(node)) => {
                // SAFETY: the caller's promise.
                return unsafe { self.stage(state, nodes, uses) };
            }
            None => {
                log::debug!("{} translates a graph of {} nodes", self.offer, nodes.len());
                if let Some(weights) = memory.int8() {
                    weights.prepare(nodes, memory, &mut *state.queue)?;
                }
                // SAFETY: the caller's promise. The steps run again only for a graph in the very same memory.
                let steps = unsafe { split::steps(nodes, uses, &**device, memory, &mut state.workspace) }?;
                (plans.insert(&state.key, steps.into()), true)
            }
        };
        entry.set_serial(serial);
        self.start(state, &entry.steps, is_new)
    }

    fn reason_to_stage(&self, node: Tensor) -> Option<Refusal> {
        let is_parted =
            || self.offer.memory.holds(node) == Some(false) && host_fallback::can_stage(node, true);
        (self.offer.can_stage(node) || is_parted()).then(|| self.offer.gate(node).err())?
    }

    /// Whether `node` is staged, or has operands on another device.
    fn runs_alone(&self, node: Tensor) -> bool {
        self.reason_to_stage(node).is_some()
            || cross_device::operands(node, &self.offer.memory).next().is_some()
    }

    /// As [`Self::compute`], for nodes of which some run alone. Each run of others is a graph of its own.
    ///
    /// # Safety
    /// Likewise.
    unsafe fn stage(&self, state: &mut State, nodes: &[Tensor], uses: Uses) -> Result<c_int, Error> {
        let Offer { device, memory, .. } = self.offer;
        let mut start = 0;
        for (index, &node) in nodes.iter().enumerate().filter(|&(_, &node)| self.runs_alone(node)) {
            // SAFETY: the caller's promise.
            let status = unsafe { self.compute(state, &nodes[start..index], uses, 0) }?;
            if status != GGML_STATUS_SUCCESS {
                return Ok(status);
            }
            state.queue.synchronize()?;
            if let Some(refusal) = self.reason_to_stage(node) {
                self.offer.report_staged(node, &refusal);
                let host_cpu = state.host_cpu.take().map_or_else(HostCpu::open, Ok)?;
                // SAFETY: the caller's promise, and the queue is idle.
                unsafe {
                    host_fallback::run(state.host_cpu.insert(host_cpu), node, memory, state.staging_threads)
                }?;
            } else {
                log::debug!("{} copies operands of `{}` from another device", self.offer, node.name());
                // SAFETY: likewise.
                unsafe { cross_device::run(node, &**device, memory, &mut *state.queue) }?;
            }
            start = index + 1;
        }
        // SAFETY: the caller's promise.
        unsafe { self.compute(state, &nodes[start..], uses, 0) }
    }

    fn start(&self, state: &mut State, steps: &Arc<[Step]>, is_new: bool) -> Result<c_int, Error> {
        if log::log_enabled!(log::Level::Debug) {
            for plan in steps.iter().map(|step| step.plan()) {
                log::debug!("{} runs {} by {}", self.offer, plan.signature(), plan.route());
            }
        }
        let (callback, argument) = state.abort;
        // SAFETY: the host gave the two together, to be called while a graph runs.
        let wants_stop = || callback.is_some_and(|wants_stop| unsafe { wants_stop(argument) });
        // Starting a known graph on a card takes no time in which to change one's mind. A new one may compile.
        if callback.is_none() || !(is_new || self.offer.memory.is_host()) {
            if wants_stop() {
                return Ok(GGML_STATUS_ABORTED);
            }
            return state.queue.replay(steps).map(|()| GGML_STATUS_SUCCESS);
        }
        for part in steps.chunks(STEPS_BETWEEN_ABORT_CHECKS) {
            if wants_stop() {
                return Ok(GGML_STATUS_ABORTED);
            }
            state.queue.run(part)?;
        }
        Ok(GGML_STATUS_SUCCESS)
    }

    /// The number that the host's scheduler gave `graph` when it made it, or zero.
    ///
    /// # Safety
    /// `graph` is null or valid.
    unsafe fn serial(&self, graph: *mut abi::Cgraph) -> u64 {
        match self.offer.layout.api_version {
            // SAFETY: the caller's promise; these hosts have the field.
            3.. if !graph.is_null() => unsafe { graph.byte_add(abi::GRAPH_UID_OFFSET).cast::<u64>().read() },
            _ => 0,
        }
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

/// The scheduler shows each split here before it allocates the graph.
unsafe extern "C" fn graph_optimize(backend: *mut abi::Backend, graph: *mut abi::Cgraph) {
    // SAFETY: the host passes the backend in which it found this callback, and lends the graph to be changed.
    guard((), || unsafe {
        let (host, backend) = (&ggml().functions, Object::<Backend>::state(backend));
        let nodes = tensors((host.ggml_graph_nodes)(graph), (host.ggml_graph_n_nodes)(graph));
        let (state, name) = (&mut *backend.state.lock(), &backend.offer.device.info().name);
        state.has_planned = true;
        state.mender.mend(&nodes, Uses::new(graph), name);
    });
}

/// # Safety
/// There are `count` tensors from `first` on, which the host lends for `'a`.
unsafe fn tensors<'a>(first: *const *mut abi::Tensor, count: c_int) -> Vec<Tensor<'a>> {
    // SAFETY: the caller's promise.
    (0..count as isize).filter_map(|index| unsafe { Tensor::new(*first.offset(index)) }).collect()
}

pub unsafe extern "C" fn graph_compute(backend: *mut abi::Backend, graph: *mut abi::Cgraph) -> c_int {
    let host = &ggml().functions;
    // SAFETY: the host passes the backend in which it found this callback, and lends the graph as it must the nodes.
    unsafe { compute_nodes(backend, (host.ggml_graph_nodes)(graph), (host.ggml_graph_n_nodes)(graph), graph) }
}

/// Starts the `count` nodes from `first` on, behind the guard. They are those of `graph`, unless that is null.
///
/// # Safety
/// `backend` is ours. The host lends the graph and the nodes for the call, and their memory until it synchronizes.
pub unsafe fn compute_nodes(
    backend: *mut abi::Backend,
    first: *const *mut abi::Tensor,
    count: c_int,
    graph: *mut abi::Cgraph,
) -> c_int {
    guard(GGML_STATUS_FAILED, || {
        // SAFETY: the caller's promise.
        let (backend, outcome) = unsafe {
            let backend = Object::<Backend>::state(backend);
            let (mut nodes, mut state) = (tensors(first, count), backend.state.lock());
            let mended = state.mender.check(&nodes);
            if backend.offer.layout.marks_nodes() {
                nodes.retain(|node| node.is_marked_for_computing());
            } else {
                split::drop_unmarked(&mut nodes);
            }
            let (uses, serial) = (Uses::new(graph), backend.serial(graph));
            (backend, mended.and_then(|()| backend.compute(&mut state, &nodes, uses, serial)))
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
            let mut state = unsafe { Object::<Backend>::state(backend) }.state.lock();
            state.queue.set_threads(threads);
            state.staging_threads = threads;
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
    guard((), || unsafe { Object::<Backend>::state(backend) }.state.lock().abort = (callback, argument));
}
