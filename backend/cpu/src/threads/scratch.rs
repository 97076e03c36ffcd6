//! Working memory that is kept between runs.

use bytemuck::{Pod, Zeroable};

use super::*;
use crate::error::out_of_memory;
use crate::simd::CACHE_LINE;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; CACHE_LINE]);

/// A buffer that only grows. It starts on a cache line, which suits every vector type.
#[derive(Default)]
pub(crate) struct Scratch(Vec<Line>);

impl Scratch {
    /// Makes room for `bytes`.
    pub(crate) fn reserve(&mut self, bytes: usize) -> Result<(), Error> {
        let lines = bytes.div_ceil(CACHE_LINE);
        if lines > self.0.len() {
            self.0 = Vec::new();
            self.0 = bytemuck::try_zeroed_vec(lines).map_err(|()| out_of_memory(bytes))?;
        }
        Ok(())
    }

    /// All that was reserved, holding whatever the last user left.
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
