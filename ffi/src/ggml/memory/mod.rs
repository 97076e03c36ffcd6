//! Where a device's tensors live.

mod device_buffer;
mod int8;
mod pinned;
pub mod plan_cache;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::{CString, c_char};
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use gyre::Precision;
use gyre_graph::{BUFFER_ALIGNMENT, Buffer, Device, DeviceKind, Error, Operand, Plan, Queue, Step};
use gyre_ops::{DType, Group, Op, Refusal, Signature, TensorDesc};
pub use int8::Int8Weights;

pub use self::plan_cache::PlanCache;
use crate::ggml::abi::{self, BufferTypeCallbacks, Layout, Object, Word, c_string, fields};
use crate::ggml::host::{Tensor, ggml};
use crate::guard::guard;
use crate::sync::Mutex;

/// The buffers that a device works in.
///
/// The CPU works in any of the host's that are plain memory. It allocates through the host's CPU buffer type, so it
/// shares mapped files, the KV cache and scratch with the CPU backend, and a split copies nothing.
pub struct Memory {
    /// Our own buffer type, which the host reaches only through our callbacks. A GPU works in no other. The CPU has one
    /// only if it converts weights: that is host memory which the host treats as a GPU's.
    own: Option<*mut abi::BufferType>,
    /// A GPU's type for what the host copies to and from its own.
    pinned: Option<*mut abi::BufferType>,
    int8: Option<Arc<Int8Weights>>,
}

impl Memory {
    /// The memory of `device`, which the host knows as `owner`. Its `plans` are dropped with their buffers.
    pub fn of(
        owner: *mut abi::Device,
        layout: &'static Layout,
        device: &Arc<dyn Device>,
        plans: &Arc<PlanCache>,
        precision: Precision,
    ) -> Self {
        let int8 =
            (precision == Precision::Int8).then(|| Arc::new(Int8Weights::new(device.clone(), plans.clone())));
        let own = || device_buffer::create_type(owner, layout, device.clone(), plans.clone(), int8.clone());
        let is_gpu = device.info().kind != DeviceKind::Cpu;
        let own = (is_gpu || int8.is_some()).then(own);
        Self { own, pinned: is_gpu.then(|| pinned::create_type(owner, layout, device.clone())), int8 }
    }

    /// Whether the device works in host memory.
    pub fn is_host(&self) -> bool {
        self.pinned.is_none()
    }

    /// Whether the host allocates for it in a type of ours.
    pub fn has_own_buffers(&self) -> bool {
        self.own.is_some()
    }

    /// Whether `tensor` is in a buffer of that type.
    pub fn owns(&self, tensor: Tensor) -> bool {
        self.own.is_some() && tensor.buffer_type() == self.own
    }

    /// The weights that may be converted, under `GYRE_PRECISION=int8`.
    pub fn int8(&self) -> Option<&Int8Weights> {
        self.int8.as_deref()
    }

    /// Adapts `steps`, which assume the host's tensor types, to any weights that were converted to INT8.
    pub fn adapt(&self, steps: Vec<Step>) -> Result<Vec<Step>, Error> {
        match self.int8() {
            Some(int8) => int8.substitute(steps),
            None => Ok(steps),
        }
    }

    /// In INT8 mode, gives long unmasked attention eight-bit operands. It follows fusion, which may make attention.
    pub fn adapt_attention(&self, steps: Vec<Step>, device: &dyn Device) -> Result<Vec<Step>, Error> {
        match self.int8() {
            Some(_) => steps.into_iter().map(|step| int8::attention::substitute(step, device)).collect(),
            None => Ok(steps),
        }
    }

    /// The type in which the host should allocate for the device.
    pub fn buffer_type(&self) -> *mut abi::BufferType {
        // SAFETY: the function has no conditions.
        self.own.unwrap_or_else(|| unsafe { (ggml().functions.ggml_backend_cpu_buffer_type)() })
    }

    /// The type of host memory that the device copies fastest, or null.
    pub fn pinned_type(&self) -> *mut abi::BufferType {
        self.pinned.unwrap_or_default()
    }

    /// Whether the device can work in buffers of a type.
    ///
    /// # Safety
    /// `buffer_type` is valid.
    pub unsafe fn reaches(&self, buffer_type: *mut abi::BufferType) -> bool {
        // SAFETY: the caller's promise.
        let is_plain = || unsafe { (ggml().functions.ggml_backend_buft_is_host)(buffer_type) };
        buffer_type == self.buffer_type() || self.is_host() && is_plain()
    }

    /// Whether the device can work in a tensor's buffer, if it has one.
    pub fn holds(&self, tensor: Tensor) -> Option<bool> {
        // SAFETY: a valid tensor's buffer type is valid.
        Some(unsafe { self.reaches(tensor.buffer_type()?) })
    }

    /// Where the device finds a tensor.
    ///
    /// # Safety
    /// The tensor's memory stays valid, and only the device touches it, whenever the operand is used.
    pub unsafe fn locate(&self, tensor: Tensor) -> Result<Operand, Error> {
        let misplaced = |place| Error::Misuse(format!("the tensor `{}` {place}", tensor.name()));
        if tensor.data().is_null() {
            return Err(misplaced("has no memory"));
        }
        match (tensor.buffer(), self.holds(tensor)) {
            // SAFETY: the buffer is of our own type.
            (Some(buffer), _) if self.owns(tensor) => unsafe {
                device_buffer::locate(buffer.as_ptr(), tensor)
            },
            // A tensor without a buffer lies in its context's own memory.
            (_, None | Some(true)) if self.is_host() => {
                // SAFETY: the caller's promise, for the bytes that ggml says the tensor spans.
                let buffer = unsafe { gyre_cpu::borrow_memory(tensor.data(), tensor.span()) };
                Ok(Operand { buffer, offset: 0 })
            }
            _ => Err(misplaced("is in another device's memory")),
        }
    }

    /// Records that a write to `tensor` failed, if it is in our buffers, so that graphs which use its buffer fail.
    pub fn mark_corrupt(&self, tensor: Tensor) {
        if let Some(buffer) = tensor.buffer().filter(|_| self.owns(tensor)) {
            // SAFETY: the buffer is of our own type.
            unsafe { device_buffer::mark_corrupt(buffer.as_ptr()) }
        }
    }
}
