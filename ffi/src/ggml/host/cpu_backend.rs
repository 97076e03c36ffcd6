//! Runs single nodes that gyre builds on the host's CPU backend.

use std::ffi::c_int;

use gyre_graph::Error;

use super::*;
use crate::ggml::abi::{GGML_STATUS_SUCCESS, SetThreads};

/// Whether the host has a CPU backend that runs `node`.
pub fn supports(node: Tensor) -> bool {
    // SAFETY: the device is the host's, and the node is valid.
    ggml()
        .device(GGML_BACKEND_DEVICE_TYPE_CPU)
        .is_some_and(|cpu| unsafe { (ggml().functions.ggml_backend_dev_supports_op)(cpu, node.as_ptr()) })
}

/// A private instance of the host's CPU backend.
pub struct CpuBackend {
    backend: NonNull<abi::Backend>,
    set_threads: Option<SetThreads>,
}

impl CpuBackend {
    pub fn open() -> Result<Self, Error> {
        let device =
            ggml().device(GGML_BACKEND_DEVICE_TYPE_CPU).ok_or_else(|| failure("it is not loaded".into()))?;
        // SAFETY: the device is the host's, and needs no parameters. That is the type of the function of this name.
        unsafe {
            let backend = NonNull::new((ggml().functions.ggml_backend_dev_init)(device, ptr::null()));
            let set_threads = transmute::<*mut _, Option<SetThreads>>(
                ggml().proc_address(device, c"ggml_backend_set_n_threads"),
            );
            Ok(Self { backend: backend.ok_or_else(|| failure("it does not start".into()))?, set_threads })
        }
    }

    /// Computes `node` from `sources`, if the backend supports it.
    ///
    /// # Safety
    /// Each shadow tensor's memory is valid for its shape and strides, and idle.
    pub unsafe fn compute(
        &mut self,
        mut node: ShadowTensor,
        mut sources: Vec<Option<ShadowTensor>>,
        threads: usize,
    ) -> Result<(), Error> {
        node.fields().flags |= GGML_TENSOR_FLAG_COMPUTE;
        for (slot, source) in node.fields().src.iter_mut().zip(&mut sources) {
            *slot = source.as_mut().map_or(ptr::null_mut(), ShadowTensor::as_ptr);
        }
        let mut nodes = [node.as_ptr()];
        // SAFETY: a shadow tensor is a whole tensor, and its sources outlive this call.
        let tensor = unsafe { Tensor::new(nodes[0]) }.expect("a shadow tensor has an address");
        let op = tensor.variant();
        if !supports(tensor) {
            return Err(failure(format!("it refuses {op}")));
        }
        let mut graph =
            SingleNodeGraph { size: 1, n_nodes: 1, n_leafs: 0, nodes: nodes.as_mut_ptr(), rest: [0; 16] };
        // SAFETY: the backend is the CPU's. The graph, its tensors and their memory outlive the call, which ends the work.
        let status = unsafe {
            self.set_threads.inspect(|set| set(self.backend.as_ptr(), threads as c_int));
            (ggml().functions.ggml_backend_graph_compute)(self.backend.as_ptr(), (&raw mut graph).cast())
        };
        if status == GGML_STATUS_SUCCESS {
            Ok(())
        } else {
            Err(failure(format!("{op} ended with the status {status}")))
        }
    }
}

impl Drop for CpuBackend {
    fn drop(&mut self) {
        // SAFETY: the backend is this value's own.
        unsafe { (ggml().functions.ggml_backend_free)(self.backend.as_ptr()) }
    }
}

fn failure(message: String) -> Error {
    Error::Device { device: "the host's CPU backend".into(), message }
}

/// A `ggml_cgraph` whose later fields are all empty, as they are in a view of another graph.
#[repr(C)]
struct SingleNodeGraph {
    size: i32,
    n_nodes: i32,
    n_leafs: i32,
    nodes: *mut *mut abi::Tensor,
    rest: [usize; 16],
}

/// A tensor like one of the host's, with its data elsewhere, and no buffer, name or `extra`.
pub struct ShadowTensor(Vec<u64>);

impl ShadowTensor {
    pub fn new(tensor: Tensor, data: *mut u8) -> Self {
        // SAFETY: the function has no conditions.
        let bytes = unsafe { (ggml().functions.ggml_tensor_overhead)() };
        let mut this = Self(vec![0; bytes.div_ceil(size_of::<u64>())]);
        let (buffer, view_src) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the tensor is valid.
        let fields = unsafe { tensor.as_ptr().read() };
        *this.fields() = abi::Tensor { data: data.cast(), buffer, view_src, view_offs: 0, ..fields };
        this
    }

    /// The same without an op or sources.
    pub fn leaf(mut self) -> Self {
        (self.fields().op, self.fields().src) = (GGML_OP_NONE, [ptr::null_mut(); GGML_MAX_SRC]);
        self
    }

    /// The same with the shape and the strides of `desc`.
    pub fn resized(mut self, desc: &TensorDesc) -> Self {
        (self.fields().ne, self.fields().nb) = (desc.shape().map(|size| size as i64), desc.strides());
        self
    }

    pub fn parameters(&mut self) -> &mut [i32] {
        &mut self.fields().op_params
    }

    fn as_ptr(&mut self) -> *mut abi::Tensor {
        self.0.as_mut_ptr().cast()
    }

    fn fields(&mut self) -> &mut abi::Tensor {
        // SAFETY: a tensor's overhead counts the whole struct, of which ours is the start, and zeros are valid in it.
        unsafe { &mut *self.as_ptr() }
    }
}
