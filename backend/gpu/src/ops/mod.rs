//! From a node's signature to the launches that compute it.
//!
//! Planning is a pure function of a [`DeviceProps`] and a signature. Each argument struct here mirrors the one in
//! its kernel's source. Kernels count rows and columns in 32 bits and addresses in 64, so planners work through
//! tall operands in [`passes`].

mod attention;
mod bandwidth;
mod conv;
pub mod dispatch;
mod formats;
mod image;
mod index;
mod indexer;
pub mod matmul;
mod moe;
mod norm;
mod pointwise;
mod rope;

use std::ops::Range;

pub use bandwidth::read_memory;
use gyre_graph::{BUFFER_ALIGNMENT, Error};
use gyre_ops::{DType, Op, Refusal, Signature, TensorDesc};

use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::runtime::stream::Geometry;

/// The most that one pass keeps of quantized activations. It holds a 1024 x 1024 diffusion step's widest.
const ACTIVATION_BYTES: usize = 96 << 20;
/// With these two, no grid passes the limits of either vendor for tensors that fit a card.
const MAX_PASS_ROWS: usize = 1 << 20;
const MAX_WIDTH: usize = 1 << 24;
/// A pass that is not the last has a multiple of this many rows, so that no tile is cut short.
const PASS_GRANULE: usize = 256;
/// Lanes that work together by shuffles.
const TEAM: u32 = 32;

/// One way to compute one signature.
pub trait Launcher: Send + Sync {
    /// The kernels that it runs, for logs and reports.
    fn route(&self) -> String {
        self.kernels().iter().map(Kernel::name).collect::<Vec<_>>().join(" + ")
    }

    /// Every kernel that it launches, but for a fallback that is loaded when it is first needed.
    fn kernels(&self) -> Vec<Kernel>;

    /// The scratch memory that it needs.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// The inputs that it reads before the kernel ahead has ended, if they are [settled](Neighbours::is_settled).
    /// If they are not, its last kernel must await its inputs before it releases the next.
    fn early_inputs(&self) -> &[usize] {
        &[]
    }

    /// As [`gyre_graph::Plan::precision`].
    fn precision(&self) -> DType {
        DType::F32
    }

    /// As [`gyre_graph::Plan::is_slower_than_its_parts`].
    fn is_slower_than_its_parts(&self) -> bool {
        false
    }

    /// The input that it reads whole and from the start, at the speed of the memory.
    fn streamed_input(&self) -> Option<usize> {
        None
    }

    /// Starts the work.
    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error>;
}

/// Where a launch's tensors are.
pub struct Addresses<'a> {
    /// In the signature's order.
    pub inputs: &'a [u64],
    /// The result.
    pub output: u64,
    /// At least [`Launcher::scratch_bytes`] bytes.
    pub scratch: u64,
    /// What the steps around it allow.
    pub neighbours: Neighbours,
}

/// What the queue knows of the steps before and after a launch. The default suits any.
#[derive(Clone, Copy, Default)]
pub struct Neighbours {
    /// Whether no kernel that may still be running writes any of [`Launcher::early_inputs`].
    pub is_settled: bool,
    /// The address and the bytes of the next [`Launcher::streamed_input`], which may be prefetched.
    pub next_weights: [u64; 2],
}

/// The gate, for a signature whose output is not empty.
pub fn plan(props: &DeviceProps, signature: &Signature) -> Result<Box<dyn Launcher>, Refusal> {
    Ok(match signature.op() {
        Op::QuantizeConvRot { group } => {
            Box::new(matmul::int8::quantize::Pack::plan(props, signature, group)?)
        }
        Op::MatMulInt8 { group } | Op::MatMulInt8With { group, .. } => {
            Box::new(matmul::int8::Linear::plan(props, signature, group)?)
        }
        Op::Int8Epilogue(epilogue) => Box::new(matmul::int8::Linear::finished(props, signature, epilogue)?),
        Op::Pointwise => Box::new(pointwise::fused::Generated::plan(&props.target, signature)?),
        Op::RopeCache(op) => Box::new(rope::cache::Caching::plan(signature, op)?),
        Op::MoeTopK(op) => Box::new(moe::top_k::Choice::plan(signature, op)?),
        Op::Attention(op) => Box::new(attention::Flash::plan(props, signature, op)?),
        Op::W4a8(layer) => Box::new(matmul::blocks::Layer::w4a8(signature, layer, None)?),
        Op::MatMul | Op::MatMulId | Op::Linear(_) => matmul::plan(props, signature)?,
        Op::GetRows => Box::new(index::get_rows::Gather::plan(signature)?),
        Op::Reduce(reduction) => Box::new(norm::Reduce::plan(signature, reduction)?),
        Op::Rope(rope) => Box::new(rope::Rotation::plan(signature, &rope)?),
        Op::ArgSort { descending, .. } => Box::new(norm::Rank::plan(signature, descending)?),
        Op::Convolution(op) => conv::plan(props, signature, op)?,
        Op::Unfold(op) => Box::new(image::Unfolding::plan(signature, op)?),
        Op::Resize(op) => Box::new(image::Resizing::plan(signature, op)),
        Op::GroupNorm(op) => Box::new(image::Normalizing::plan(signature, op)?),
        Op::Timesteps(op) => Box::new(image::Embedding::plan(signature, op)?),
        Op::LastRows => Box::new(index::last_rows::LastRows::plan(&signature.inputs()[0])?),
        Op::SetRows if signature.may_repeat_rows() => Box::new(index::last_rows::Update::plan(signature)?),
        op if op.is_elementwise() => Box::new(pointwise::elementwise::Sweeps::plan(signature)),
        op => return Err(Refusal::Op { name: op.name().into() }),
    })
}

/// Every kernel that is shipped for `target`.
pub fn catalog(target: &Target) -> Vec<Kernel> {
    [
        attention::catalog(target),
        matmul::int8::quantize::catalog(),
        matmul::int8::catalog(target),
        matmul::catalog(target),
        vec![index::get_rows::kernel()],
        pointwise::elementwise::catalog(),
        norm::catalog(),
        conv::catalog(target),
        image::catalog(),
        vec![rope::KERNEL, rope::cache::KERNEL, index::last_rows::KERNEL],
        moe::top_k::catalog(),
        vec![bandwidth::kernel()],
    ]
    .concat()
}

/// How many rows one pass takes, if each needs `row_bytes` of scratch. Passes come out about equally tall.
fn pass_rows(rows: usize, row_bytes: usize) -> usize {
    let fitting = (ACTIVATION_BYTES / row_bytes.max(1)).clamp(1, MAX_PASS_ROWS);
    if rows <= fitting {
        return rows;
    }
    let granule = if fitting >= PASS_GRANULE { PASS_GRANULE } else { 1 };
    rows.div_ceil(rows.div_ceil(fitting / granule * granule)).next_multiple_of(granule)
}

fn passes(rows: usize, pass_rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(pass_rows).map(move |start| start..rows.min(start + pass_rows))
}

fn check_width(what: &'static str, found: usize) -> Result<(), Refusal> {
    check_limits([(what, found, MAX_WIDTH)])
}

/// Each is what is counted, its count, and the most that it may be.
fn check_limits<const N: usize>(limits: [(&'static str, usize, usize); N]) -> Result<(), Refusal> {
    let passed = limits.into_iter().find(|&(_, found, limit)| found > limit);
    passed.map_or(Ok(()), |(what, found, limit)| Err(Refusal::TooLarge { what, found, limit }))
}

fn is_fully_aligned(desc: &TensorDesc) -> bool {
    desc.alignment() == TensorDesc::FULL_ALIGNMENT
}

/// Lays the parts of a launcher's scratch one after another.
#[derive(Clone, Copy, Default)]
struct Scratch {
    bytes: usize,
}

impl Scratch {
    /// Returns the part's offset.
    fn reserve(&mut self, bytes: usize) -> u64 {
        let offset = self.bytes;
        self.bytes += bytes.next_multiple_of(BUFFER_ALIGNMENT);
        offset as u64
    }
}

/// A count that planning has bounded, as kernels take it.
fn count(value: usize) -> u32 {
    u32::try_from(value).expect("planners bound each count that a kernel gets")
}

/// The address `bytes` after `base`.
fn after(base: u64, bytes: usize) -> u64 {
    base + bytes as u64
}

fn blocks(blocks: usize, threads: u32) -> Geometry {
    Geometry { grid: [count(blocks), 1, 1], block: threads, shared_bytes: 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passes_are_even_and_bounded() {
        assert_eq!(pass_rows(8104, 10240), 8104);
        assert_eq!(pass_rows(75600, 5120), 18944);
        assert_eq!(pass_rows(3 << 20, 0), MAX_PASS_ROWS);
        assert_eq!(pass_rows(10, 40 << 20), 2);
        assert_eq!(passes(5, 2).collect::<Vec<_>>(), [0..2, 2..4, 4..5]);
    }
}
