//! cuBLASLt and hipBLASLt.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Zeroable;

use super::*;
use crate::runtime::memory::Allocation;
use crate::vendor::blas::{self as api, Heuristic};
use crate::vendor::{Constant, Handle};

/// What NVIDIA recommends for Hopper, and enough for every older card.
const WORKSPACE_BYTES: usize = 32 << 20;
/// The most alignment that cuBLASLt asks about, and what it assumes unless told.
const FULL_ALIGNMENT: u32 = 256;
/// A model has a few dozen shapes at one batch size, and batch sizes come and go.
const MAX_CACHED_PLANS: usize = 1024;

/// A card's idle library handles. Destroying one synchronizes the whole device, which would invalidate another
/// library's stream capture, so they last as long as the device.
pub(crate) struct HandlePool {
    context: Arc<Context>,
    idle: Mutex<Vec<(LtApi, SendHandle)>>,
}

impl HandlePool {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, idle: Mutex::default() }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(LtApi, SendHandle)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The card must be current.
    fn take(&self, api: LtApi) -> Result<SendHandle, String> {
        if let Some((_, handle)) = self.idle().pop() {
            return Ok(handle);
        }
        let (driver, mut handle) = (&self.context.driver, ptr::null_mut());
        // SAFETY: the pointer is to a live handle, which is bound to the current card.
        succeeded(unsafe { (api.create)(&mut handle) }, "starting")?;
        // hipBLASLt clears memory of its own on the default stream as it starts, and our streams do not wait for that one.
        let waited = match driver.vendor() {
            // SAFETY: the card is current.
            Vendor::Amd => unsafe { (driver.api.stream_synchronize)(ptr::null_mut()) },
            Vendor::Nvidia => 0,
        };
        driver
            .check(waited, "starting the BLAS")
            .inspect_err(|_| self.idle().push((api, SendHandle(handle))))?;
        Ok(SendHandle(handle))
    }
}

impl Drop for HandlePool {
    fn drop(&mut self) {
        for (api, handle) in self.idle().drain(..) {
            // SAFETY: the handle is ours, and no session has it.
            self.context.release(|_| unsafe { (api.destroy)(handle.0) });
        }
    }
}

pub(crate) struct Session {
    api: LtApi,
    context: Arc<Context>,
    pool: Arc<HandlePool>,
    handle: SendHandle,
    workspace: Allocation,
    /// By shape and alignment. Failures are cached too.
    plans: HashMap<(Shape, u32), Result<MatmulPlan, String>>,
}

/// The descriptors and the algorithm for one shape.
struct MatmulPlan {
    desc: Descriptor,
    /// Of the weights, the activations and the output.
    layouts: [Descriptor; 3],
    heuristic: Heuristic,
}

impl Session {
    pub fn open(api: LtApi, pool: &Arc<HandlePool>) -> Result<Self, String> {
        let context = pool.context.clone();
        let workspace = Allocation::new(&context, WORKSPACE_BYTES).map_err(|error| error.to_string())?;
        Ok(Self {
            api,
            context,
            handle: pool.take(api)?,
            pool: pool.clone(),
            workspace,
            plans: HashMap::new(),
        })
    }

    pub fn gemm(&mut self, stream: SendHandle, gemm: Gemm) -> Result<(), String> {
        let [weights, activations, output] = gemm.operands;
        let alignment = 1 << (weights | activations | output | u64::from(FULL_ALIGNMENT)).trailing_zeros();
        let key = (gemm.shape, alignment);
        if !self.plans.contains_key(&key) {
            if self.plans.len() == MAX_CACHED_PLANS {
                self.plans.clear();
            }
            self.plans.insert(key, self.plan(gemm.shape, alignment));
        }
        let plan = self.plans[&key].as_ref().map_err(Clone::clone)?;
        let [a, b, d] = plan.layouts.each_ref().map(Descriptor::raw);
        let (alpha, beta) = (gemm.shape.alpha_bits(), 0_u32);
        // SAFETY: the descriptors are live and describe the operands, and the workspace is this stream's alone.
        // The output is also C, which both libraries allow and which a beta of 0 leaves unread.
        let status = unsafe {
            (self.api.matmul)(
                self.handle.0,
                plan.desc.raw(),
                untyped(&alpha),
                weights,
                a,
                activations,
                b,
                untyped(&beta),
                output,
                d,
                output,
                d,
                untyped(&plan.heuristic),
                self.workspace.address,
                WORKSPACE_BYTES,
                stream.0,
            )
        };
        succeeded(status, "a GEMM")
    }

    fn plan(&self, shape: Shape, alignment: u32) -> Result<MatmulPlan, String> {
        let constant = |element| match element {
            Element::I8 => api::LT_I8,
            Element::I32 => api::LT_I32,
            Element::F16 => api::LT_F16,
            Element::Bf16 => api::LT_BF16,
            Element::F32 => api::LT_F32,
        };
        let Shape { input, output, m, k, n, weight_stride, output_stride } = shape;
        let compute =
            if input.accumulator() == Element::I32 { api::LT_COMPUTE_I32 } else { api::LT_COMPUTE_F32 };
        let desc = self.matmul_desc(compute, constant(input.accumulator()))?;
        let layouts = [
            self.layout(constant(input), k, n, weight_stride)?,
            self.layout(constant(input), k, m, k)?,
            self.layout(constant(output), n, m, output_stride)?,
        ];
        let preference = self.preference(alignment)?;
        let [a, b, d] = layouts.each_ref().map(Descriptor::raw);
        let (mut heuristic, mut found) = (Heuristic::zeroed(), 0);
        // SAFETY: the descriptors are live, and there is room for the one result that is asked for.
        let status = unsafe {
            (self.api.heuristic)(
                self.handle.0,
                desc.raw(),
                a,
                b,
                d,
                d,
                preference.raw(),
                1,
                &mut heuristic,
                &mut found,
            )
        };
        if status != 0 || found < 1 {
            return Err(format!("the BLAS has no kernel for {shape:?} (status {status})"));
        }
        Ok(MatmulPlan { desc, layouts, heuristic })
    }

    fn matmul_desc(&self, compute: Constant, scale: Constant) -> Result<Descriptor, String> {
        let constant = |constant| self.context.constant(constant);
        // SAFETY: the pointer is to a live handle.
        let desc = Descriptor::new(self.api.desc_destroy, |handle| unsafe {
            (self.api.desc_create)(handle, constant(compute), constant(scale))
        })?;
        for (attribute, operation) in [(api::LT_TRANS_A, api::LT_OP_T), (api::LT_TRANS_B, api::LT_OP_N)] {
            self.set(self.api.desc_set, &desc, attribute, constant(operation))?;
        }
        Ok(desc)
    }

    /// A column-major matrix.
    fn layout(
        &self,
        element: Constant,
        height: usize,
        width: usize,
        ld: usize,
    ) -> Result<Descriptor, String> {
        // SAFETY: the pointer is to a live handle.
        Descriptor::new(self.api.layout_destroy, |handle| unsafe {
            (self.api.layout_create)(
                handle,
                self.context.constant(element),
                height as u64,
                width as u64,
                ld as i64,
            )
        })
    }

    fn preference(&self, alignment: u32) -> Result<Descriptor, String> {
        // SAFETY: the pointer is to a live handle.
        let preference = Descriptor::new(self.api.preference_destroy, |handle| unsafe {
            (self.api.preference_create)(handle)
        })?;
        self.set(self.api.preference_set, &preference, api::LT_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        if self.context.driver.vendor() == Vendor::Nvidia {
            for operand in
                [api::LT_ALIGNMENT_A, api::LT_ALIGNMENT_B, api::LT_ALIGNMENT_C, api::LT_ALIGNMENT_D]
            {
                self.set(self.api.preference_set, &preference, operand, alignment)?;
            }
        }
        Ok(preference)
    }

    /// `T` must be the attribute's documented type, which the library checks by its size.
    fn set<T>(
        &self,
        setter: unsafe extern "C" fn(Handle, i32, *const std::ffi::c_void, usize) -> Status,
        descriptor: &Descriptor,
        attribute: Constant,
        value: T,
    ) -> Result<(), String> {
        // SAFETY: the descriptor is live and of the setter's kind, and the value has the size that is passed.
        let status = unsafe {
            setter(descriptor.raw(), self.context.constant(attribute), untyped(&value), size_of::<T>())
        };
        succeeded(status, "an attribute")
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.plans.clear();
        // This waits for the handle's work, so that another stream may have it.
        self.context.release(|_| 0);
        self.pool.idle().push((self.api, self.handle));
    }
}

/// A host-side descriptor, which the library no longer uses once a call has returned.
struct Descriptor {
    handle: SendHandle,
    destroy: unsafe extern "C" fn(Handle) -> Status,
}

impl Descriptor {
    fn new(
        destroy: unsafe extern "C" fn(Handle) -> Status,
        create: impl FnOnce(&mut Handle) -> Status,
    ) -> Result<Self, String> {
        let mut handle = ptr::null_mut();
        succeeded(create(&mut handle), "a descriptor")?;
        Ok(Self { handle: SendHandle(handle), destroy })
    }

    fn raw(&self) -> Handle {
        self.handle.0
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours, and `destroy` is the function for its kind.
        unsafe { (self.destroy)(self.handle.0) };
    }
}
