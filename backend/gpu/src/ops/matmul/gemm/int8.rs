//! When `gemm_int8` is faster than the F16 GEMM, and how it lays out its shared memory.

use super::*;
use crate::arch::Caps;
use crate::ops::matmul::streaming::{FRAGMENT_FORMATS, HALF_N, VECTOR_BYTES};

/// A K tile of one row of activations: both parts of a `QuantizedRow`.
pub(super) const ROW_BYTES: usize = 320;
const MAX_STAGES: usize = 4;
/// The queue of tiles, the rows' factors, and what the alignment of the stages wastes. With cp.async, more stages have a
/// longer queue.
const STATIC_BYTES: [usize; 2] = [2048, 3072];
/// Where the lanes trade quants: with mma.sync those of a format that has no fragment reader, and on AMD all.
const TRANSPOSE_BYTES: usize = 8192;
const STRIP_BUFFER_BYTES: usize = 10240;

/// Whether the card's rates make it faster than the F16 GEMM. Both are bound by the tensor cores, by FMAs, or by
/// issuing their instructions, which these count for 16 x 8 x 32 multiply-adds in the tallest tile.
pub(super) fn beats_f16(caps: &Caps, dtype: DType) -> bool {
    use DType::*;
    const F16_ISSUES: u32 = 22;
    let clocks = &caps.tuning.clocks;
    let (offset_mma, fmas, issues) = match dtype {
        Q4_1 | Q5_1 | Q4_K | Q5_K => (clocks.f16_mma / 16, 9, 14),
        Q3_K | Q6_K | IQ1_M | IQ2_XS | IQ2_S | NVFP4 => (0, 12, 20),
        _ => (0, 8, 14),
    };
    if !caps.has_mma_sync() {
        // On AMD only vector instructions count, and the F16 GEMM has about this many.
        const F16_VECTOR_ISSUES: u32 = 3;
        let total = |mma: u32, vector: u32| if clocks.overlaps { mma.max(vector) } else { mma + vector };
        return total(clocks.int8_mma, issues * clocks.fma)
            <= total(clocks.f16_mma, F16_VECTOR_ISSUES * clocks.fma);
    }
    (clocks.int8_mma + offset_mma).max(fmas * clocks.fma).max(issues) <= clocks.f16_mma.max(F16_ISSUES)
}

/// A kernel's pipeline.
pub(super) struct Stages {
    uses_mma: bool,
    m: u32,
    formats: &'static [DType],
    weight_pitch: usize,
    count: usize,
    bytes: usize,
}

impl Stages {
    /// None if not even one fits. W4A8 has no `formats`.
    pub fn fit(caps: &Caps, uses_mma: bool, m: u32, formats: &'static [DType]) -> Option<Self> {
        let vectors = |dtype: &DType| {
            let misalignment =
                if dtype.block_bytes().is_multiple_of(VECTOR_BYTES) { 0 } else { VECTOR_BYTES - 2 };
            (k_tile_bytes(*dtype) + misalignment).div_ceil(VECTOR_BYTES)
        };
        let least = formats.iter().map(vectors).max().unwrap_or(K_TILE / 2 / VECTOR_BYTES);
        let has_reader = |dtype: &DType| FRAGMENT_FORMATS.contains(dtype) || *dtype == DType::Q3_K;
        let traded_bytes = match (uses_mma, caps.has_mma_sync()) {
            (true, true) if !formats.iter().all(has_reader) => TRANSPOSE_BYTES,
            (true, false) => STRIP_BUFFER_BYTES,
            _ => 0,
        };
        let room = caps.shared_bytes - STATIC_BYTES[usize::from(caps.cp_async)] - traded_bytes;
        // An odd number of vectors puts eight rows in different banks. Pascal has no room for that with Q8_0.
        [least | 1, least].into_iter().find_map(|vectors| {
            let weight_pitch = vectors * VECTOR_BYTES;
            let bytes = 2 * HALF_N as usize * weight_pitch + m as usize * ROW_BYTES;
            let count = (room / bytes).min(if caps.cp_async { MAX_STAGES } else { 1 });
            (count > 0).then_some(Self { uses_mma, m, formats, weight_pitch, count, bytes })
        })
    }

    /// With its dynamic shared memory.
    pub fn kernel(self) -> (Kernel, usize) {
        let defines = vec![
            ("TILE_M", self.m),
            ("STAGES", count(self.count)),
            ("WEIGHT_PITCH", count(self.weight_pitch)),
            ("USES_MMA", self.uses_mma.into()),
        ];
        (Kernel::new("gemm_int8", defines).taking(self.formats), self.count * self.bytes)
    }
}
