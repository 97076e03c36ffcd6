//! `ggml_backend_device`: one of gyre's devices, as the host sees it.

use std::collections::HashSet;
use std::ffi::{CString, c_char, c_uint, c_void};
use std::sync::{Arc, Mutex, Once, PoisonError};
use std::{fmt, ptr};

use gyre::Precision;
use gyre_graph::Device;
use gyre_ops::{DType, Op, Refusal};

use super::abi::{
    self, DeviceCaps, DeviceProps, GGML_BACKEND_DEVICE_TYPE_ACCEL, GGML_BACKEND_DEVICE_TYPE_GPU,
    GGML_BACKEND_DEVICE_TYPE_IGPU,
};
use super::extensions::kernels::Kernels;
use super::gate_cache::GateCache;
use super::host::ggml;
use super::layout::{self, Layout};
use super::memory::Memory;
use super::object::{Object, c_string, fields};
use super::plan_cache::PlanCache;
use super::signatures::DeviceCallbacks;
use super::tensor::Tensor;
use super::translate::translate;
use super::{backend, event, split, staging};
use crate::guard::guard;

/// Reasons can hold shapes, which change from call to call, so what is remembered of them is bounded.
const MAX_REPORTED_REFUSALS: usize = 1024;

/// From this many tokens on, sending a weight to the card costs less than using it where it is. ggml's own GPU
/// backends draw the line at the same place.
const MIN_OFFLOADED_TOKENS: usize = 32;

/// Ops that stable-diffusion.cpp writes out in others when they are refused, which is faster than staging them.
const WRITTEN_OUT: [&str; 5] =
    ["FLASH_ATTN_EXT", "sd.rope_apply.v1", "sd.sage_attn.v1", "sd.sol_attn.v1", "sd.window_attn.v1"];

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

/// A device offered to the host. It lives as long as the process.
pub struct Offer {
    pub device: Arc<dyn Device>,
    pub layout: &'static Layout,
    pub memory: Memory,
    pub plans: Arc<PlanCache>,
    pub name: CString,
    /// The threads for a staged node, unless the host names a count.
    pub threads: usize,
    kernels: Kernels,
    accepted: GateCache,
    /// Whether the host should pass it over unless the user names it.
    stands_back: bool,
    /// Whether it leaves all but ConvRot to the host, whose own code is faster.
    is_sparing: bool,
    description: CString,
    pci_id: Option<CString>,
    reported: Mutex<HashSet<(&'static str, Refusal, Fate)>>,
}

/// What becomes of a node that the gate refuses.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fate {
    Left,
    Stranded,
    Staged,
}

/// Offers `device` as a member of `registry`.
pub fn create(
    registry: *mut abi::Registry,
    layout: &'static Layout,
    device: Arc<dyn Device>,
    stands_back: bool,
    is_sparing: bool,
    precision: Precision,
    threads: usize,
) -> *mut abi::Device {
    Object::create(|this| {
        let plans = Arc::default();
        let offer = Offer {
            layout,
            memory: Memory::of(this, layout, &device, &plans, precision),
            plans,
            threads,
            kernels: Kernels::default(),
            accepted: GateCache::default(),
            stands_back,
            is_sparing,
            name: c_string(&device.info().name),
            description: c_string(&device.info().description),
            pci_id: device.info().pci_id.as_deref().map(c_string),
            reported: Mutex::default(),
            device,
        };
        (fields(&[], layout::DEVICE, &CALLBACKS, &[registry.cast()]), offer)
    })
}

/// Of the nodes that gyre does not run, the first gets a warning, since it explains a slow model.
static WARNING: Once = Once::new();

/// So does the first that a card stages, even after another was left to the host: each one stalls the card.
static STALL_WARNING: Once = Once::new();

fn warn_of_first(warning: &Once, message: &str) {
    if warning.is_completed() {
        log::info!("{message}");
    }
    warning.call_once(|| log::warn!("{message}; GYRE_LOG=info names any others"));
}

/// Whether `node` multiplies by FP8 weights in stable-diffusion.cpp. That host asks before it writes such a node, and
/// at a refusal casts the weights to BF16 on the device, so nothing is left to it.
fn gets_a_cast(node: Tensor) -> bool {
    let is_fp8 = |weights: Tensor| weights.dtype().is_ok_and(|dtype| DType::FP8.contains(&dtype));
    node.op() == "MUL_MAT" && node.source(0).is_some_and(is_fp8) && ggml().is_built_for_stable_diffusion()
}

impl Offer {
    pub fn gate(&self, node: Tensor) -> Result<(), Refusal> {
        let Some(work) = translate(node)? else { return Ok(()) };
        if self.is_sparing
            && !matches!(
                work.op,
                Op::QuantizeConvRot { .. } | Op::MatMulInt8 { .. } | Op::MatMulInt8With { .. }
            )
        {
            return Err(Refusal::Layout {
                operand: "the processor",
                required: "one that gyre has vector code for",
            });
        }
        self.accepted.check(work.signature()?, |signature| self.device.plan(signature).map(drop))
    }

    /// For a node that works in place on a result which has no memory yet, whether we take that result's node.
    ///
    /// ggml's scheduler places the two separately, and the first decides the memory of both. Only the same answer
    /// for both keeps them on one device.
    fn takes_owner(&self, node: Tensor) -> Option<bool> {
        let owner = node.owner();
        let is_undecided = node.is_in_place() && owner.buffer().is_none() && !owner.is_leaf_or_view();
        (is_undecided && self.memory.has_own_buffers())
            .then(|| self.kernels.cover(owner) && (self.gate(owner).is_ok() || self.takes_to_stage(owner)))
    }

    /// Whether `node` may be staged, if the gate refuses it.
    pub fn can_stage(&self, node: Tensor) -> bool {
        let is_tied = self.takes_owner(node).unwrap_or_else(|| node.is_in_place() && self.memory.owns(node));
        staging::can_stage(node, is_tied)
    }

    /// Whether to take a node that the gate refuses, and stage it. A scheduler's fallback is safe in host memory.
    fn takes_to_stage(&self, node: Tensor) -> bool {
        self.memory.has_own_buffers()
            && !WRITTEN_OUT.contains(&node.variant())
            && !gets_a_cast(node)
            && self.can_stage(node)
    }

    /// The answer to a host that asks whether `node` can run here.
    fn supports(&self, node: Tensor) -> bool {
        let (refusal, is_taken) = if self.takes_owner(node) == Some(false) {
            let required = "the result of a node that gyre takes";
            (Refusal::Layout { operand: "what it overwrites", required }, false)
        } else {
            let Err(refusal) = self.gate(node) else { return true };
            (refusal, self.takes_to_stage(node))
        };
        if gets_a_cast(node) {
            return false;
        }
        self.note_in_profile(node, &refusal);
        if !is_taken {
            self.report(node, refusal);
        }
        is_taken
    }

    fn is_first(&self, op: &'static str, refusal: &Refusal, fate: Fate) -> bool {
        let mut reported = self.reported.lock().unwrap_or_else(PoisonError::into_inner);
        reported.len() < MAX_REPORTED_REFUSALS && reported.insert((op, refusal.clone(), fate))
    }

    fn note_in_profile(&self, node: Tensor, refusal: &Refusal) {
        if let Some(observer) = gyre_graph::observer::get() {
            let example = format_args!("`{}` {:?}", node.name(), node.shape());
            observer.refused(&self.device.info().name, node.variant(), &example, refusal);
        }
    }

    /// Logs each reason for staging once.
    pub fn report_staged(&self, node: Tensor, refusal: &Refusal) {
        self.note_in_profile(node, refusal);
        let op = node.variant();
        if self.is_first(op, refusal, Fate::Staged) {
            let message =
                format!("{self} stages {op} through the host's CPU backend, which is slow: {refusal}");
            warn_of_first(if self.memory.is_host() { &WARNING } else { &STALL_WARNING }, &message);
        }
    }

    /// Logs each reason for a refusal once. That is an error if the host has no other device to turn to.
    fn report(&self, node: Tensor, refusal: Refusal) {
        static THREADS_ARE_SHARED: Once = Once::new();
        if self.memory.is_host() {
            THREADS_ARE_SHARED.call_once(|| ggml().lend_threads());
        }
        let is_stranded = self.memory.owns(node);
        let (op, fate) = (node.variant(), if is_stranded { Fate::Stranded } else { Fate::Left });
        let is_news = !self.is_sparing && !WARNING.is_completed();
        let is_heard = is_stranded || is_news || log::log_enabled!(log::Level::Info);
        if !is_heard || !self.is_first(op, &refusal, fate) {
            return;
        }
        if is_stranded {
            log::error!(
                "the host wants {op} to write `{}` in {self}'s memory, but {refusal}; \
                 keep that tensor on the CPU (in llama.cpp, pass --no-kv-offload)",
                node.name()
            );
        } else if is_news {
            warn_of_first(&WARNING, &format!("{self} leaves {op} to the host: {refusal}"));
        } else {
            log::info!("{self} leaves {op} to the host: {refusal}");
        }
    }

    /// Whether a node whose weights are in host memory is worth copying them for.
    fn wants(&self, node: Tensor) -> bool {
        let [_, rows, matrices, batches] = node.shape();
        let tokens = match node.op() {
            // It reads a few rows of a large table.
            "GET_ROWS" => 0,
            "MUL_MAT" => rows,
            "MUL_MAT_ID" | "ROPE" => matrices,
            _ => rows.saturating_mul(matrices).saturating_mul(batches),
        };
        !self.memory.is_host() && tokens >= MIN_OFFLOADED_TOKENS
    }

    /// llama.cpp gives whole layers to an integrated GPU, but only stray ops to an accelerator.
    ///
    /// It also neither uses nor queries an integrated GPU while it has another, unless that one is named. As a
    /// second discrete GPU, ours would be skipped only if both spelled the card's id alike, and only after a query
    /// of its memory had made a context there.
    fn device_type(&self) -> c_uint {
        if self.is_sparing {
            GGML_BACKEND_DEVICE_TYPE_ACCEL
        } else if self.memory.is_host() || self.stands_back {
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
                // stable-diffusion.cpp takes this as leave to pass plain CPU buffers.
                buffer_from_host_ptr: !self.memory.has_own_buffers(),
                events: is_gpu,
                // A mapped file would be in memory twice, where the device copies it within the same memory.
                mmap_support: is_gpu && !self.device.is_integrated() || !self.memory.has_own_buffers(),
            },
        }
    }
}

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.device.info().name)
    }
}

/// Runs a callback's body on its device's state, behind the guard.
///
/// # Safety
/// `device` came from [`create`], as any that the host finds these callbacks in did.
unsafe fn with<T>(device: *mut abi::Device, fallback: T, body: impl FnOnce(&'static Offer) -> T) -> T {
    // SAFETY: the caller's promise; devices are never destroyed.
    guard(fallback, || body(unsafe { Object::state(device) }))
}

unsafe extern "C" fn get_name(device: *mut abi::Device) -> *const c_char {
    // SAFETY: the device is ours.
    unsafe { with(device, ptr::null(), |offer| offer.name.as_ptr()) }
}

unsafe extern "C" fn get_description(device: *mut abi::Device) -> *const c_char {
    // SAFETY: the device is ours.
    unsafe { with(device, ptr::null(), |offer| offer.description.as_ptr()) }
}

unsafe extern "C" fn get_memory(device: *mut abi::Device, free: *mut usize, total: *mut usize) {
    // SAFETY: the device is ours, and the host gives room for both answers.
    unsafe { (*free, *total) = with(device, (0, 0), Offer::capacity) }
}

unsafe extern "C" fn get_type(device: *mut abi::Device) -> c_uint {
    // SAFETY: the device is ours.
    unsafe { with(device, GGML_BACKEND_DEVICE_TYPE_GPU, Offer::device_type) }
}

unsafe extern "C" fn get_props(device: *mut abi::Device, properties: *mut DeviceProps) {
    // SAFETY: the device is ours, and the struct has the same size in every supported host.
    unsafe { with(device, (), |offer| properties.write(offer.properties())) }
}

unsafe extern "C" fn init_backend(device: *mut abi::Device, _parameters: *const c_char) -> *mut abi::Backend {
    let open = |offer| {
        let backend = backend::create(device, offer);
        backend.inspect_err(|error| log::error!("{offer} cannot start: {error}")).unwrap_or_default()
    };
    // SAFETY: the device is ours.
    unsafe { with(device, ptr::null_mut(), open) }
}

unsafe extern "C" fn get_buffer_type(device: *mut abi::Device) -> *mut abi::BufferType {
    // SAFETY: the device is ours.
    unsafe { with(device, ptr::null_mut(), |offer| offer.memory.buffer_type()) }
}

unsafe extern "C" fn get_host_buffer_type(device: *mut abi::Device) -> *mut abi::BufferType {
    // SAFETY: the device is ours.
    unsafe { with(device, ptr::null_mut(), |offer| offer.memory.pinned_type()) }
}

unsafe extern "C" fn buffer_from_host_ptr(
    device: *mut abi::Device,
    start: *mut c_void,
    bytes: usize,
    _largest_tensor: usize,
) -> *mut abi::Buffer {
    // SAFETY: the device is ours, and the host's own memory goes to the host's own function.
    unsafe {
        with(device, ptr::null_mut(), |offer| {
            let wrap = ggml().functions.ggml_backend_cpu_buffer_from_ptr;
            if offer.memory.has_own_buffers() { ptr::null_mut() } else { wrap(start, bytes) }
        })
    }
}

pub unsafe extern "C" fn supports_op(device: *mut abi::Device, node: *const abi::Tensor) -> bool {
    // SAFETY: the host lends the node for the call.
    let Some(node) = (unsafe { Tensor::new(node) }) else { return false };
    let judge = |offer: &Offer| {
        split::observe(node);
        staging::note_question();
        offer.kernels.learn(device, node);
        offer.supports(node)
    };
    // SAFETY: the device is ours.
    unsafe { with(device, false, judge) }
}

unsafe extern "C" fn supports_buft(device: *mut abi::Device, buffer_type: *mut abi::BufferType) -> bool {
    // SAFETY: the device is ours, and the buffer type is one of the host's.
    unsafe { with(device, false, |offer| offer.memory.reaches(buffer_type)) }
}

unsafe extern "C" fn offload_op(device: *mut abi::Device, node: *const abi::Tensor) -> bool {
    // SAFETY: the device is ours, and the host lends the node for the call.
    unsafe { with(device, false, |offer| Tensor::new(node).is_some_and(|node| offer.wants(node))) }
}

unsafe extern "C" fn event_new(device: *mut abi::Device) -> *mut abi::Event {
    let create = |offer: &Offer| {
        let made = (!offer.memory.is_host()).then(|| offer.device.create_event());
        let made = made.and_then(|made| made.inspect_err(|error| log::error!("{error}")).ok());
        made.map_or(ptr::null_mut(), |made| event::create(device, made))
    };
    // SAFETY: the device is ours.
    unsafe { with(device, ptr::null_mut(), create) }
}
