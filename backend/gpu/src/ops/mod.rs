//! The planners, which turn a node's signature into launches of the kernels under `kernels/ops/`.
//!
//! Planning is a pure function of the [`DeviceProps`] and a signature, and is also the support check.

mod argmax;
mod args;
mod attention;
mod bandwidth;
mod candidate;
mod conv;
pub mod dispatch;
mod formats;
mod hyper_connection;
mod image;
mod index;
mod indexer;
mod launcher;
mod limits;
mod linalg;
pub mod matmul;
mod moe;
mod norm;
mod peak;
mod pointwise;
mod recurrent;
mod rope;
mod single;
mod sort;
mod sparse;

use bytemuck::Zeroable;
use gyre_graph::Error;
use gyre_ops::elementwise::Element;
use gyre_ops::linear::Inputs;
use gyre_ops::{DType, Linear, Op, Refusal, Signature, TensorDesc};

use self::args::{Divisor, FlatRows, Indexer};
pub use self::bandwidth::read_memory;
use self::dispatch::{Dispatch, Geometry};
use self::formats::has_aligned_rows;
pub use self::launcher::{Addresses, Launcher, Neighbours};
use self::launcher::{Scratch, WARP, after, blocks};
use self::limits::*;
pub use self::peak::Peak;
use self::single::{PlanResult, launch_once};
use crate::arch::{DeviceProps, Target};
use crate::jit::Kernel;

/// Plans or refuses a signature whose output is not empty.
pub fn plan(props: &DeviceProps, signature: &Signature) -> Result<Box<dyn Launcher>, Refusal> {
    Ok(match signature.op() {
        Op::QuantizeConvRot { group } => {
            Box::new(matmul::int8::quantize::Pack::plan(props, signature, group)?)
        }
        Op::MatMulInt8 { .. }
        | Op::MatMulInt8With { .. }
        | Op::MatMulIdInt8 { .. }
        | Op::Int8Epilogue(_)
        | Op::Int8Glu(_)
        | Op::Linear(Linear { convrot: Some(_), .. }) => matmul::int8::plan(props, signature)?,
        Op::Pointwise => pointwise::fused::plan(&props.target, signature)?,
        Op::RopeCache(op) => rope::cache::plan(signature, op)?,
        Op::MoeTopK(op) => moe::top_k::plan(signature, op)?,
        Op::Attention(op) => attention::plan(props, signature, op)?,
        Op::AttentionInt8 { scale } => attention::int8::plan(props, signature, scale)?,
        Op::W4a8(layer) => matmul::plan_w4a8(props, signature, layer)?,
        Op::MatMul | Op::MatMulId | Op::Linear(_) => matmul::plan(props, signature)?,
        Op::GetRows => index::get_rows::plan(signature)?,
        Op::Reduce(reduction) => norm::reduce_rows::plan(signature, reduction)?,
        Op::Rope(rope) => rope::plan(signature, &rope)?,
        Op::Recurrence(_) | Op::SsmConv(_) => recurrent::plan(props, signature)?,
        Op::ArgMax => argmax::plan(signature)?,
        Op::ArgSort { descending, .. } => sort::argsort::plan(signature, descending)?,
        Op::LightningIndexer => sparse::lightning_indexer::plan(props, signature)?,
        Op::TopKMask(op) => sparse::top_k_mask::plan(props, signature, op)?,
        Op::HcPre { scale, gated } => hyper_connection::plan_pre(signature, scale, gated)?,
        Op::HcComb { epsilon, iterations } => hyper_connection::plan_comb(signature, epsilon, iterations)?,
        Op::HcPost => hyper_connection::plan_post(signature)?,
        Op::OutProd => linalg::plan_out_prod(signature)?,
        Op::SolveTriangular => linalg::plan_solve_triangular(signature)?,
        Op::CountEqual => linalg::plan_count_equal(signature)?,
        Op::Convolution(_) | Op::Convolution3d { .. } | Op::TransposedConvolution { .. } => {
            conv::plan(props, signature)?
        }
        Op::FusedConvolution(_) => conv::plan(props, signature)?,
        Op::DepthwiseConvolution { window } => conv::depthwise::plan_convolution(signature, window)?,
        Op::Pool { window, pooling } => conv::depthwise::plan_pool(signature, window, pooling)?,
        Op::FoldLine { stride, padding, .. } => conv::col2im::plan(signature, stride, padding)?,
        Op::Unfold(op) => conv::im2col::plan(signature, op)?,
        Op::Resize(op) => image::resize::plan(signature, op)?,
        Op::GroupNorm(op) => norm::group_norm::plan(signature, op)?,
        Op::Timesteps(op) => image::timesteps::plan(signature, op)?,
        Op::LastRows => index::last_rows::plan(&signature.inputs()[0])?,
        Op::SetRows if signature.may_repeat_rows() => index::last_rows::plan_set_rows(signature)?,
        op if op.is_elementwise() => pointwise::elementwise::plan(signature)?,
        op => return Err(Refusal::Op { name: op.name().into() }),
    })
}

/// Every kernel that is shipped for `target`, with those that take over after a failed first-use check.
pub fn catalog(target: &Target) -> Vec<Kernel> {
    let mut kernels = selectable(target);
    let mut vector = selectable(&target.with_vector_kernels());
    vector.retain(|kernel| !kernels.contains(kernel));
    kernels.append(&mut vector);
    kernels
}

fn selectable(target: &Target) -> Vec<Kernel> {
    let without_variants = vec![
        argmax::KERNEL,
        bandwidth::KERNEL,
        conv::im2col::KERNEL,
        image::resize::KERNEL,
        image::timesteps::KERNEL,
        index::last_rows::KERNEL,
        norm::group_norm::KERNEL,
        norm::reduce_rows::KERNEL,
        rope::cache::KERNEL,
        rope::KERNEL,
        sparse::top_k_mask::KERNEL,
        sort::argsort::KERNEL,
        sort::long_rows::MERGE,
        sort::long_rows::SELECT,
        sort::long_rows::TILES,
    ];
    [
        without_variants,
        attention::catalog(target),
        matmul::int8::quantize::catalog(target),
        matmul::int8::catalog(target),
        matmul::catalog(target),
        index::get_rows::catalog(),
        pointwise::elementwise::catalog(),
        conv::catalog(target),
        sparse::lightning_indexer::catalog(target),
        hyper_connection::catalog(),
        linalg::catalog(),
        moe::top_k::catalog(),
        peak::catalog(target),
        recurrent::catalog(target),
    ]
    .concat()
}
