//! rocBLAS.

use std::ptr;

use super::*;
use crate::runtime::driver::up_to_nul;
use crate::vendor::blas::{self as api};

pub(crate) struct Session {
    api: RocblasApi,
    context: Arc<Context>,
    handle: SendHandle,
}

impl Session {
    pub fn open(api: RocblasApi, context: &Arc<Context>, stream: SendHandle) -> Result<Self, String> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live handle, which is bound to the current card.
        succeeded(unsafe { (api.create)(&mut handle) }, "starting")?;
        let session = Self { api, context: context.clone(), handle: SendHandle(handle) };
        // SAFETY: the stream outlives its session.
        succeeded(unsafe { (api.set_stream)(handle, stream.0) }, "taking the stream")?;
        // Before ROCm 7 it may otherwise add floats in an order that varies.
        let no_atomics = context.constant(api::ROCBLAS_NO_ATOMICS);
        // SAFETY: the handle is live.
        succeeded(unsafe { (api.set_atomics)(handle, no_atomics) }, "forbidding atomics")?;
        Ok(session)
    }

    pub fn gemm(
        &mut self,
        Gemm { shape, operands: [weights, activations, output] }: Gemm,
    ) -> Result<(), String> {
        let constant = |constant| self.context.constant(constant);
        let [input_type, output_type, compute_type] = [shape.input, shape.output, shape.input.accumulator()]
            .map(|element| {
                constant(match element {
                    Element::I8 => api::ROCBLAS_I8,
                    Element::I32 => api::ROCBLAS_I32,
                    Element::F16 => api::ROCBLAS_F16,
                    Element::Bf16 => api::ROCBLAS_BF16,
                    Element::F32 => api::ROCBLAS_F32,
                })
            });
        let [m, n, k, weight_stride, output_stride] =
            [shape.n, shape.m, shape.k, shape.weight_stride, shape.output_stride].map(|size| size as i32);
        let (alpha, beta) = (shape.alpha_bits(), 0_u32);
        let (any_solution, no_flags) = (0, 0);
        // SAFETY: the sizes describe the operands. A new handle reads alpha and beta from host memory. C and D
        // may be one matrix when their types and leading dimensions agree.
        let status = unsafe {
            (self.api.gemm)(
                self.handle.0,
                constant(api::ROCBLAS_OP_T),
                constant(api::ROCBLAS_OP_N),
                m,
                n,
                k,
                untyped(&alpha),
                weights,
                input_type,
                weight_stride,
                activations,
                input_type,
                k,
                untyped(&beta),
                output,
                output_type,
                output_stride,
                output,
                output_type,
                output_stride,
                compute_type,
                constant(api::ROCBLAS_STANDARD),
                any_solution,
                no_flags,
            )
        };
        succeeded(status, "a GEMM")
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and `release` waits for its work.
        self.context.release(|_| unsafe { (self.api.destroy)(self.handle.0) });
    }
}

/// The library's version without its build, such as `5.1.0`. This does not start it.
pub(super) fn version(api: &RocblasApi) -> String {
    let mut text = [0_u8; 256];
    // SAFETY: it writes no more than the length that it is given, and nothing if that is too short.
    unsafe { (api.version)(text.as_mut_ptr().cast(), text.len()) };
    up_to_nul(&text).split('.').take(3).collect::<Vec<_>>().join(".")
}
