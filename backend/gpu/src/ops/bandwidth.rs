//! The kernel that measures how fast a card reads its memory.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;

use super::blocks;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;

const THREADS: u32 = 256;
const BLOCK_CHUNKS: usize = 8 * THREADS as usize;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    chunks: u64,
    count: u64,
    sink: u64,
}

pub(super) fn kernel() -> Kernel {
    Kernel::new("read_memory", Vec::new())
}

/// Reads `bytes` bytes, a positive multiple of 16, from `address`. The first word may be overwritten.
pub fn read_memory(stream: &mut dyn Dispatch, address: u64, bytes: usize) -> Result<(), Error> {
    let chunks = bytes / 16;
    let params = Params { chunks: address, count: chunks as u64, sink: address };
    stream.launch(&kernel(), blocks(chunks.div_ceil(BLOCK_CHUNKS), THREADS), &params)
}
