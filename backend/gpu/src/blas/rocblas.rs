//! rocBLAS.

use std::ptr;
use std::sync::Arc;

use super::{Gemm, VendorGemm, succeeded, untyped};
use crate::context::{Context, Shared};
use crate::vendor::blas::{self as api, RocblasApi};

pub(crate) struct Session {
    api: RocblasApi,
    context: Arc<Context>,
    handle: Shared,
}

impl Session {
    pub fn open(api: RocblasApi, context: &Arc<Context>, stream: Shared) -> Result<Self, String> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live handle, which is bound to the current card.
        succeeded(unsafe { (api.create)(&mut handle) }, "starting")?;
        let session = Self { api, context: context.clone(), handle: Shared(handle) };
        // SAFETY: the stream outlives its session.
        succeeded(unsafe { (api.set_stream)(handle, stream.0) }, "taking the stream")?;
        Ok(session)
    }

    pub fn multiply(
        &mut self,
        Gemm { shape, operands: [weights, activations, output] }: Gemm,
    ) -> Result<(), String> {
        let constant = |constant| self.context.constant(constant);
        let [input_type, output_type, compute_type] = match shape.kind {
            VendorGemm::Bf16 => [api::ROCBLAS_BF16, api::ROCBLAS_BF16, api::ROCBLAS_F32],
            VendorGemm::Int8 => [api::ROCBLAS_I8, api::ROCBLAS_I32, api::ROCBLAS_I32],
        }
        .map(constant);
        let [m, n, k] = [shape.columns, shape.rows, shape.depth].map(|size| size as i32);
        let (alpha, beta) = (shape.kind.one(), 0_u32);
        let (any_solution, no_flags) = (0, 0);
        // SAFETY: the sizes describe the operands. A new handle reads alpha and beta from host memory. C and D
        // may be one matrix when their types and leading dimensions agree.
        let status = unsafe {
            (self.api.gemm)(
                self.handle.0,
                constant(api::ROCBLAS_TRANSPOSE),
                constant(api::ROCBLAS_AS_STORED),
                m,
                n,
                k,
                untyped(&alpha),
                weights,
                input_type,
                k,
                activations,
                input_type,
                k,
                untyped(&beta),
                output,
                output_type,
                m,
                output,
                output_type,
                m,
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
