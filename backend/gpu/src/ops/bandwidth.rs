//! The kernel that measures how fast a card reads its memory.

use super::args::ReadMemoryParams;
use super::*;

const THREADS: u32 = 256;
const BLOCK_VECTORS: usize = 8 * THREADS as usize;

pub(crate) const KERNEL: Kernel = Kernel::new("read_memory", Vec::new());

/// Reads `bytes` bytes, a positive multiple of 16, from `address`. The first word may be overwritten.
pub fn read_memory(stream: &mut dyn Dispatch, address: u64, bytes: usize) -> Result<(), Error> {
    let vectors = bytes / 16;
    let params = ReadMemoryParams { vectors: address, count: vectors as u64, checksum: address };
    stream.launch(&KERNEL, blocks(vectors.div_ceil(BLOCK_VECTORS), THREADS), &params)
}
