//! The prompts of a recurrence on tensor cores, in the chunked form of `kernels/ops/recurrent/chunk.cuh`.

use super::*;
use crate::arch::Caps;

const CHUNK: usize = 16;
const MAX_KEY_WIDTH: usize = 128;
/// With fewer tokens, the serial kernel's one launch is faster than these two.
const MIN_TOKENS: usize = 16;
const SOLVE_THREADS: u32 = 256;
const SCAN_WARPS: u32 = 4;
/// Value columns for each CTA of the scan.
const SCAN_COLUMNS: usize = 64;

const VARIANTS: [Variant; 3] = [(GATED_DELTA, false), (GATED_DELTA, true), (MAMBA, false)];

fn kernels(variant: Variant) -> [Kernel; 2] {
    ["chunk_solve_mma", "chunk_scan_mma"].map(|file| kernel(file, variant))
}

pub(super) fn catalog(caps: &Caps) -> Vec<Kernel> {
    VARIANTS.into_iter().filter(|_| caps.has_bf16_mma()).flat_map(kernels).collect()
}

pub(super) struct Chunked {
    pub kernels: [Kernel; 2],
    /// How many of each sequence's first tokens it takes. The others each leave a snapshot, which it cannot.
    pub tokens: usize,
    /// The most tokens in one launch.
    pub pass_tokens: usize,
    /// The second axis of the solve's grid.
    solve_groups: usize,
    /// Of each CTA of the scan.
    scan_threads: u32,
    shared_bytes: usize,
    /// Where in scratch the tiles of the keys and of the heads are.
    tiles: [u64; 2],
}

impl Chunked {
    /// None if it does not take the problem, whose rows must be aligned vectors.
    pub fn plan(props: &DeviceProps, variant: Variant, sizes: &Sizes, scratch: &mut Scratch) -> Option<Self> {
        let Sizes { key_width, heads, states, has_channel_decay, .. } = *sizes;
        let (caps, tokens) = (&props.target.caps(), sizes.tokens + 1 - states.slots);
        // The sizes of `KeyTiles` and `HeadTile`. An operand takes four bytes a value, in its two parts.
        let (groups, decays) =
            if has_channel_decay { (heads, MAX_KEY_WIDTH) } else { (sizes.key_heads, 2 * CHUNK) };
        // The update has keys of its own if they are decayed, or if the atom does not transpose them as it loads.
        let operands = if has_channel_decay || !caps.has_mma_sync() { 3 } else { 2 };
        let (key_bytes, head_bytes) =
            (4 * operands * CHUNK * MAX_KEY_WIDTH, 4 * (2 * CHUNK * CHUNK + decays));
        let chunk_bytes = [groups * key_bytes, heads * head_bytes].map(|bytes| bytes * states.sequences);
        let fits = key_width <= MAX_KEY_WIDTH
            && key_width.is_multiple_of(8)
            && heads <= MAX_GRID_AXIS
            && chunk_bytes[0] + chunk_bytes[1] <= ACTIVATION_BYTES;
        (caps.has_bf16_mma() && VARIANTS.contains(&variant) && tokens >= MIN_TOKENS && fits).then(|| {
            let chunks = pass_rows(tokens.div_ceil(CHUNK), chunk_bytes[0] + chunk_bytes[1]);
            let stage_bytes = key_bytes + head_bytes + 4 * CHUNK * (SCAN_COLUMNS + 4);
            // Without asynchronous copies, the scan has as many warps again to copy.
            let (stages, warps) = if caps.cp_async { (3, SCAN_WARPS) } else { (2, 2 * SCAN_WARPS) };
            // Under PDL, a card puts two CTAs on one SM and none on the next, unless each takes over half of one.
            let has_idle_sms = sizes.value_width.div_ceil(SCAN_COLUMNS) * heads * states.sequences
                <= props.sm_count as usize;
            Self {
                kernels: kernels(variant),
                tokens,
                pass_tokens: chunks * CHUNK,
                solve_groups: groups * (heads / groups).div_ceil(CHUNK),
                scan_threads: warps * caps.wave_size,
                shared_bytes: (stages * stage_bytes).max(if has_idle_sms {
                    caps.shared_bytes / 2 + 1024
                } else {
                    0
                }),
                tiles: chunk_bytes.map(|bytes| scratch.reserve(bytes * chunks)),
            }
        })
    }

    /// Runs one pass, and leaves the state after it in slot 0 of `params`.
    pub fn launch(
        &self,
        stream: &mut dyn Dispatch,
        scratch: u64,
        params: RecurrenceParams,
    ) -> Result<(), Error> {
        let [key_tiles, head_tiles] = self.tiles.map(|offset| scratch + offset);
        let (params, sequences) =
            (RecurrenceParams { key_tiles, head_tiles, ..params }, params.states.sequences);
        let chunks = (params.end_token - params.first_token).div_ceil(count(CHUNK));
        let solve =
            Geometry { grid: [chunks, count(self.solve_groups), sequences], ..blocks(1, SOLVE_THREADS) };
        stream.launch(&self.kernels[0], solve, &params)?;
        let grid = [params.value_width.div_ceil(count(SCAN_COLUMNS)), params.heads, sequences];
        let scan = Geometry { grid, block: self.scan_threads, shared_bytes: count(self.shared_bytes) };
        stream.launch(&self.kernels[1], scan, &params)
    }
}
