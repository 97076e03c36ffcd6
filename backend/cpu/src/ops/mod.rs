//! The planner, which is also the support check. Each op is a module whose `plan` refuses a signature or returns the
//! [`Kernel`] for it, so an op that was accepted cannot be refused when it runs.

mod argmax;
mod argsort;
mod attention;
mod conv;
mod convrot;
mod count_equal;
mod elementwise;
mod get_rows;
mod hyper_connection;
mod kernel;
mod lightning_indexer;
mod matmul;
mod norm;
mod out_prod;
mod pointwise;
mod recurrent;
mod resize;
mod rope;
mod solve_triangular;
mod timesteps;
mod top_k_mask;

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_graph::{Error, Plan};
use gyre_ops::elementwise::Element;
use gyre_ops::{DType, Int8Epilogue, Op, Refusal, Signature, TensorDesc};
use half::f16;

pub(crate) use self::kernel::Workspace;
use self::kernel::{Call, Kernel, memory_cost};
use crate::buffer::{Operands, Spans};
use crate::formats::activations::{ActivationBlock, SUB_BLOCKS};
use crate::formats::{GEMV_COLUMNS, convert};
use crate::simd::{Int8Dot, IsaLevel, MAX_LANES, Simd, array, vectorized, with_simd};
use crate::threads::{SharedOperands, Threads};

fn plan(level: IsaLevel, signature: &Signature) -> Result<Kernel, Refusal> {
    Ok(match signature.op() {
        Op::ArgMax => argmax::plan(signature),
        Op::ArgSort { descending, .. } => argsort::plan(descending, signature),
        Op::Attention(op) => attention::plan(op, signature)?,
        Op::Convolution(_) | Op::Convolution3d { .. } | Op::TransposedConvolution { .. } => {
            conv::implicit_gemm::plan(signature)?
        }
        Op::CountEqual => count_equal::plan(signature),
        Op::DepthwiseConvolution { window } => conv::depthwise::plan_convolution(window, signature)?,
        Op::FoldLine { stride, padding, .. } => conv::col2im::plan(stride, padding, signature),
        Op::GetRows => get_rows::plan(signature),
        Op::GroupNorm(op) => norm::group::plan(op, signature),
        Op::HcComb { epsilon, iterations } => hyper_connection::plan_comb(epsilon, iterations, signature),
        Op::HcPost => hyper_connection::plan_post(signature),
        Op::HcPre { scale, gated } => hyper_connection::plan_pre(scale, gated, signature),
        Op::Int8Epilogue(epilogue) => matmul::int8::plan(epilogue, signature),
        Op::LightningIndexer => lightning_indexer::plan(signature),
        Op::MatMul | Op::MatMulId => matmul::plan(level, signature)?,
        Op::MatMulIdInt8 { group } => matmul::int8::plan(Int8Epilogue::none(Some(group)), signature),
        Op::MatMulInt8 { group } => matmul::int8::plan(Int8Epilogue::none(group), signature),
        Op::MatMulInt8With { group, scales } => {
            matmul::int8::plan(Int8Epilogue { scales, ..Int8Epilogue::none(group) }, signature)
        }
        Op::OutProd => out_prod::plan(signature),
        Op::Pointwise => pointwise::plan(signature)?,
        Op::Pool { window, pooling } => conv::depthwise::plan_pool(window, pooling, signature)?,
        Op::QuantizeConvRot { group } => convrot::plan(group, signature),
        Op::Recurrence(_) | Op::SsmConv(_) => recurrent::plan(signature)?,
        Op::Reduce(reduction) => norm::rows::plan(reduction, signature),
        Op::Resize(op) => resize::plan(op, signature),
        Op::Rope(op) => rope::plan(op, signature),
        Op::SolveTriangular => solve_triangular::plan(signature),
        Op::Timesteps(op) => timesteps::plan(op, signature),
        Op::TopKMask(op) => top_k_mask::plan(op, signature),
        Op::Unfold(op) => conv::im2col::plan(op, signature)?,
        Op::W4a8(op) => matmul::quantized::w4a8::plan(op, signature),
        op if op.is_elementwise() => elementwise::plan(signature),
        op => return Err(Refusal::Op { name: op.name().into() }),
    })
}

pub(crate) struct CpuPlan {
    signature: Signature,
    level: IsaLevel,
    kernel: Kernel,
    spans: Spans,
}

impl CpuPlan {
    pub(crate) fn new(level: IsaLevel, signature: &Signature) -> Result<Self, Refusal> {
        let kernel = plan(level, signature)?;
        Ok(CpuPlan { signature: signature.clone(), level, kernel, spans: Spans::of(signature) })
    }

    pub(crate) fn spans(&self) -> &Spans {
        &self.spans
    }

    pub(crate) fn cost(&self) -> usize {
        self.kernel.cost
    }

    pub(crate) fn run(
        &self,
        operands: Operands,
        threads: &mut Threads,
        workspace: &mut Workspace,
    ) -> Result<(), Error> {
        let CpuPlan { signature, level, kernel, .. } = self;
        if signature.output().is_empty() {
            return Ok(());
        }
        (kernel.run)(Call { level: *level, signature, cost: kernel.cost, operands, threads, workspace })
    }
}

impl Plan for CpuPlan {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn route(&self) -> String {
        format!("{} {}", self.level.isa(), self.kernel.name.unwrap_or(self.signature.op().name()))
    }
}
