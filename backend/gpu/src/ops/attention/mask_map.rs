//! The mask block map, which lets the main kernel skip fully masked KV tiles, and not read the mask where it is zero.

use super::*;
use crate::ops::args::{AttentionMaskMapParams, AttentionParams, KeyPrefetch, MaskMap};

pub const MASK_BLOCK_KEYS: usize = 128;
/// Bounds the scratch. It allows 8,192 queries in GQA groups of 4, by 2 million keys.
const MAX_MASK_BLOCKS: usize = 1 << 22;
const THREADS: u32 = 128;

pub const KERNEL: Kernel = Kernel::new("attention_mask_map", Vec::new());

#[derive(Clone, Copy)]
pub struct MaskMapPass {
    mask_blocks: usize,
    tile_rows: usize,
    has_row_lists: bool,
    key_prefetch: KeyPrefetch,
    /// The offsets in scratch of the blocks' kinds, and of their bits of visible keys.
    offsets: [u64; 2],
}

fn mask_blocks(problem: &Problem, tile_rows: usize) -> usize {
    let volumes = problem.inputs.mask.map_or(0, |mask| mask.shape()[3]);
    problem.sizes.positions.div_ceil(MASK_BLOCK_KEYS) * problem.rows().div_ceil(tile_rows) * volumes
}

impl MaskMapPass {
    pub fn is_possible(problem: &Problem, tile_rows: usize) -> bool {
        problem.inputs.mask.is_some_and(|mask| {
            mask.shape()[2] == 1 && mask.width().is_multiple_of(8) && has_aligned_rows(&mask, 16)
        }) && mask_blocks(problem, tile_rows) <= MAX_MASK_BLOCKS
    }

    /// Whether the map also marks the keys that are missing from a row list. Sequences that share a mask share its map.
    pub fn includes_row_lists(problem: &Problem) -> bool {
        problem.has_row_list()
            && problem.inputs.mask.is_some_and(|mask| mask.shape()[3] == problem.sizes.sequences)
    }

    pub fn plan(main: &MainPlan, key_prefetch: KeyPrefetch, scratch: &mut Scratch) -> Self {
        let (problem, tile_rows) = (&main.problem, main.tile_rows);
        let mask_blocks = mask_blocks(problem, tile_rows);
        Self {
            mask_blocks,
            tile_rows,
            has_row_lists: Self::includes_row_lists(problem),
            key_prefetch,
            offsets: [size_of::<u32>(), MASK_BLOCK_KEYS / 8]
                .map(|bytes| scratch.reserve(mask_blocks * bytes)),
        }
    }

    /// Returns the map's addresses.
    pub fn launch(
        self,
        stream: &mut dyn Dispatch,
        common: AttentionParams,
        scratch: u64,
    ) -> Result<MaskMap, Error> {
        let [kinds, visible] = self.offsets.map(|offset| scratch + offset);
        let (mask_map, tile_rows) = (MaskMap { kinds, visible }, count(self.tile_rows));
        let params = AttentionMaskMapParams {
            common,
            mask_map,
            tile_rows,
            has_row_lists: self.has_row_lists.into(),
            key_prefetch: self.key_prefetch,
            ..Zeroable::zeroed()
        };
        stream.launch(&KERNEL, blocks(self.mask_blocks, THREADS), &params).map(|()| mask_map)
    }
}
