//! The choice of each token's experts.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::{MoeTopK, Refusal, Signature};

use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::{Addresses, Launcher, MAX_PASS_ROWS, WARP, blocks, check_limits, count};

const THREADS: u32 = 128;
/// Experts that a lane holds, in each configuration.
const HELD: [u32; 2] = [4, 16];
const MAX_EXPERTS: usize = (HELD[1] * WARP) as usize;

fn kernel(held: u32) -> Kernel {
    Kernel::new("moe_top_k", vec![("HELD", held)])
}

pub(crate) fn catalog() -> Vec<Kernel> {
    HELD.map(kernel).into()
}

/// Is its kernel's argument, but for the addresses.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Choice {
    logits: u64,
    ids: u64,
    results: u64,
    id_stride: u64,
    tokens: u32,
    experts: u32,
    used: u32,
    is_sigmoid: u32,
    normalizes: u32,
    bounds: [f32; 2],
    unused: u32,
}

impl Choice {
    fn kernel(&self) -> Kernel {
        kernel(HELD[usize::from(self.experts > HELD[0] * WARP)])
    }

    pub fn plan(signature: &Signature, op: MoeTopK) -> Result<Self, Refusal> {
        let (logits, ids) = (&signature.inputs()[0], &signature.inputs()[1]);
        check_limits([
            ("the number of experts", logits.width(), MAX_EXPERTS),
            ("the number of experts used", ids.width(), WARP as usize),
            ("the number of tokens", logits.rows(), MAX_PASS_ROWS),
        ])?;
        Ok(Self {
            id_stride: ids.strides()[1] as u64,
            tokens: count(logits.rows()),
            experts: count(logits.width()),
            used: count(ids.width()),
            is_sigmoid: op.sigmoid.into(),
            normalizes: op.normalize.is_some().into(),
            bounds: op.normalize.unwrap_or_default(),
            ..Self::zeroed()
        })
    }
}

impl Launcher for Choice {
    fn kernels(&self) -> Vec<Kernel> {
        vec![self.kernel()]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let params = Self { logits: at.inputs[0], ids: at.inputs[1], results: at.outputs[0], ..*self };
        stream.launch(&self.kernel(), blocks(self.tokens.div_ceil(THREADS / WARP) as usize, THREADS), &params)
    }
}
