//! The ggml that loaded us: its functions, and which layout it has.

pub mod cpu_backend;
pub mod extensions;
pub mod liveness;
pub mod logger;
mod tensor;

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::mem::{self, transmute};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use gyre_cpu::OpenMpParallel;
use gyre_ops::{DType, Refusal, TensorDesc};

pub use self::extensions::{ExtensionOp, Extensions};
pub use self::liveness::UseCounts;
pub use self::tensor::Tensor;
use crate::ggml::abi::layout::{BackendMeasurement, LAYOUTS, Measurement, REGISTRY};
use crate::ggml::abi::{
    self, GGML_BACKEND_DEVICE_TYPE_CPU, GGML_BACKEND_DEVICE_TYPE_GPU, GGML_BACKEND_DEVICE_TYPE_IGPU,
    GGML_MAX_SRC, GGML_OP_NONE, GGML_TENSOR_FLAG_COMPUTE, HostFunctions, Layout, static_name,
};
use crate::os::Module;

/// No table comes near this many slots, so a search that gets this far has missed.
const MAX_SLOTS: usize = 32;

static GGML: OnceLock<Ggml> = OnceLock::new();

/// Why a host gets no devices.
#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error("this host does not export {0}; gyre needs ggml as a shared library, or to be linked in")]
    Hidden(&'static str),
    #[error("this host was built with a ggml-gyre.h that does not pass {0}; rebuild it with this gyre's")]
    NotPassed(&'static str),
    #[error("this process holds two copies of ggml, and gyre already serves the other")]
    SecondCopy,
    #[error("this host's ggml is unknown to gyre ({0}); it knows ggml {known}", known = known_releases())]
    UnknownLayout(Measurement),
}

fn known_releases() -> String {
    LAYOUTS.iter().map(|layout| layout.releases).collect::<Vec<_>>().join(", ")
}

/// The host's copy of ggml.
pub struct Ggml {
    pub functions: HostFunctions,
    /// Only the ggml of newer stable-diffusion.cpp has them.
    pub extensions: Option<Extensions>,
    _keeps_functions_loaded: Option<Module>,
}

/// The host's ggml, once [`Ggml::adopt`] has it. Every callback runs after that.
pub fn ggml() -> &'static Ggml {
    GGML.get().expect("callbacks are handed out only after the host is found")
}

impl Ggml {
    /// The host's ggml, if it has been found.
    pub fn found() -> Option<&'static Self> {
        GGML.get()
    }

    /// Finds the ggml that is calling us.
    pub fn of_caller() -> Result<&'static Self, HostError> {
        // The registry's library links the rest of ggml, so one lookup scope serves for every function.
        const IN_REGISTRY: &str = "ggml_backend_dev_by_type";
        let module = Module::caller_with(IN_REGISTRY).ok_or(HostError::Hidden(IN_REGISTRY))?;
        let find = |name: &str| module.symbol(name);
        // SAFETY: the names are ggml's, and the module is kept open beside the addresses.
        let (functions, extensions) = unsafe { (HostFunctions::resolve(find), Extensions::resolve(find)) };
        Self::adopt(functions.map_err(HostError::Hidden)?, extensions, Some(module))
    }

    /// Serves the ggml that has `functions`. Without a `module` to hold, they are linked into our caller.
    pub fn adopt(
        functions: HostFunctions,
        extensions: Option<Extensions>,
        module: Option<Module>,
    ) -> Result<&'static Self, HostError> {
        let identity = functions.ggml_op_name;
        let first = GGML.get_or_init(|| Self { functions, extensions, _keeps_functions_loaded: module });
        // Another copy may number its ops differently, and callbacks could not tell which copy is calling.
        ptr::fn_addr_eq(first.functions.ggml_op_name, identity).then_some(first).ok_or(HostError::SecondCopy)
    }

    /// The first registered device of a type.
    fn device(&self, kind: c_uint) -> Option<*mut abi::Device> {
        // SAFETY: the function takes any device type.
        Some(unsafe { (self.functions.ggml_backend_dev_by_type)(kind) }).filter(|device| !device.is_null())
    }

    pub fn has_gpu(&self) -> bool {
        self.device(GGML_BACKEND_DEVICE_TYPE_GPU).or(self.device(GGML_BACKEND_DEVICE_TYPE_IGPU)).is_some()
    }

    pub fn has_only_integrated_gpus(&self) -> bool {
        self.has_gpu() && self.device(GGML_BACKEND_DEVICE_TYPE_GPU).is_none()
    }

    /// stable-diffusion.cpp compiles only against a ggml with longer tensor names than upstream's 64 bytes.
    pub fn is_built_for_stable_diffusion(&self) -> bool {
        const UPSTREAM_TENSOR_OVERHEAD: usize = 304 + 64;
        // SAFETY: the function has no conditions.
        unsafe { (self.functions.ggml_tensor_overhead)() >= UPSTREAM_TENSOR_OVERHEAD + 64 }
    }

    /// Lets the CPU device compute on the threads of the host's CPU backend, if those are OpenMP's.
    pub fn lend_threads(&self) {
        let Some(device) = self.device(GGML_BACKEND_DEVICE_TYPE_CPU) else { return };
        // SAFETY: a device starts with a callback, which lies in its backend's module.
        let callback = unsafe { device.cast::<*const c_void>().read() };
        if let Some(parallel) = Module::pin(callback).and_then(|module| module.symbol("GOMP_parallel")) {
            log::info!("GYRE_CPU takes turns with the host's CPU backend, and so uses its OpenMP threads");
            // SAFETY: that is the type of the function of this name, whose runtime is pinned.
            unsafe { gyre_cpu::borrow_threads(mem::transmute::<*mut c_void, OpenMpParallel>(parallel)) };
        }
    }

    /// What the registry of `device` offers under `name`, or null.
    ///
    /// # Safety
    /// `device` is one of the host's, whose layout is known.
    pub unsafe fn proc_address(&self, device: *mut abi::Device, name: &CStr) -> *mut c_void {
        type GetProcAddress = unsafe extern "C" fn(*mut abi::Registry, *const c_char) -> *mut c_void;
        let slot = REGISTRY.position("get_proc_address").expect("a registry has that slot");
        // SAFETY: the caller's promise. A registry's table follows its version, and this slot may be null.
        unsafe {
            let registry = (self.functions.ggml_backend_dev_backend_reg)(device);
            let get = registry.cast::<Option<GetProcAddress>>().add(1 + slot).read();
            get.map_or(ptr::null_mut(), |get| get(registry, name.as_ptr()))
        }
    }

    /// Measures the host's own CPU objects and matches them to a layout.
    pub fn layout(&self) -> Result<&'static Layout, HostError> {
        let measurement = Measurement {
            buffer_type_slots: self.buffer_type_slots(),
            buffer_slots: self.buffer_slots(),
            backend: self.measure_backend(),
        };
        measurement.layout().ok_or(HostError::UnknownLayout(measurement))
    }

    /// A buffer object that owns nothing. The host made it, and so may free it.
    pub fn empty_buffer(&self, size: usize) -> *mut abi::Buffer {
        // SAFETY: the function only records the pointer, which it wants aligned.
        unsafe { (self.functions.ggml_backend_cpu_buffer_from_ptr)(ptr::null_mut(), size) }
    }

    /// The CPU buffer type fills four slots, and the fourth, `is_host`, ends the table.
    fn buffer_type_slots(&self) -> usize {
        // SAFETY: the object is static, and reading stops at its fourth callback.
        let words = unsafe { words((self.functions.ggml_backend_cpu_buffer_type)()) };
        words.enumerate().filter(|(_, word)| !word.is_null()).nth(3).map_or(0, |(slot, _)| slot + 1)
    }

    /// A buffer's table is followed by its type.
    fn buffer_slots(&self) -> usize {
        let buffer = self.empty_buffer(0);
        // SAFETY: the buffer is alive until it is freed here, and reading stops at a field of it.
        unsafe {
            let slots = position(buffer, (self.functions.ggml_backend_buffer_get_type)(buffer));
            (self.functions.ggml_backend_buffer_free)(buffer);
            slots
        }
    }

    /// A device's table is followed by its registry. A backend's lies between its GUID and its device, and
    /// `graph_compute` is the last slot that the CPU's fills.
    fn measure_backend(&self) -> Option<BackendMeasurement> {
        // SAFETY: each object is checked for null and alive while it is read, and reading stops at a field
        // of it. A registry starts with its API version in every ggml.
        unsafe {
            let device = self.device(GGML_BACKEND_DEVICE_TYPE_CPU)?;
            let registry = (self.functions.ggml_backend_dev_backend_reg)(device);
            let backend = (self.functions.ggml_backend_dev_init)(device, ptr::null());
            if backend.is_null() {
                return None;
            }
            let slots = position(backend, device).saturating_sub(1);
            let table: Vec<_> = words(backend).skip(1).take(slots).collect();
            (self.functions.ggml_backend_free)(backend);
            Some(BackendMeasurement {
                api_version: registry.cast::<i32>().read(),
                device_slots: position(device, registry),
                slots,
                graph_compute_slot: table.iter().rposition(|word| !word.is_null()),
            })
        }
    }
}

/// An object's pointer-sized words, each read when it is asked for.
///
/// # Safety
/// The caller stops before the object ends.
unsafe fn words<T>(object: *mut T) -> impl Iterator<Item = *const c_void> {
    // SAFETY: the caller's promise.
    (0..MAX_SLOTS).map(move |index| unsafe { object.cast::<*const c_void>().add(index).read() })
}

/// Which word of `object` holds `field`, or 0, which matches no layout.
///
/// # Safety
/// One of the object's fields holds that value.
unsafe fn position<T, F>(object: *mut T, field: *mut F) -> usize {
    // SAFETY: the search ends at that field.
    unsafe { words(object) }.position(|word| ptr::addr_eq(word, field)).unwrap_or(0)
}
