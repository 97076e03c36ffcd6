//! What Hopper's product needs beyond the others': maps for the copy engine, and the sizes of its rings.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::{Linear, TensorDesc};

use super::tiling::{HALF, Tiling};
use super::{BlockGemm, step_bytes};
use crate::jit::Kernel;
use crate::ops::count;
use crate::ops::dispatch::Dispatch;
use crate::runtime::stream::{Geometry, TensorMap, TmaLayout};

/// Each row of a box starts at a multiple of this many bytes, and is such a multiple long.
const COPY_GRANULE: usize = 16;
/// With this, a byte's place in a bundle fits 31 bits.
const LONGEST_STRIDE: usize = 1 << 27;
const SHARED_BYTES: u32 = 227 << 10;
const MOST_WEIGHT_STAGES: u32 = 8;

/// The size of `Shared` in `gemm_wgmma.cu`. The rest holds at least two steps of the widest weights.
fn fixed_shared_bytes(tile_rows: u32) -> u32 {
    (128 << 10) + 32 * tile_rows + 512
}

/// How the copy engine sees a matrix. See `gemm_wgmma.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Bundling {
    /// Rows in a bundle.
    members: usize,
    /// Of a bundle, from its first row's start to its last row's end.
    bytes: usize,
    pitch: usize,
}

/// The largest power of two, up to the granule, that divides `bytes`.
fn alignment(bytes: usize) -> usize {
    1 << (bytes | COPY_GRANULE).trailing_zeros()
}

impl Bundling {
    /// None for weights that the engine cannot copy.
    pub fn of(weights: &TensorDesc) -> Option<Self> {
        let (stride, step) = (weights.strides()[1], step_bytes(weights.dtype()));
        let members = COPY_GRANULE / alignment(stride);
        let misalignment = COPY_GRANULE - alignment(stride | step);
        // With an odd number of granules, neighbouring rows start in different banks.
        let pitch = ((misalignment + step).div_ceil(COPY_GRANULE) | 1) * COPY_GRANULE;
        let fits = weights.alignment() >= COPY_GRANULE
            && (weights.row_bytes()..=LONGEST_STRIDE).contains(&stride)
            && (stride | weights.row_bytes()).is_multiple_of(2)
            && weights.shape()[1].is_multiple_of(members);
        fits.then(|| Self { members, bytes: (members - 1) * stride + weights.row_bytes(), pitch })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    maps: [TensorMap; Linear::MAX_MATRICES],
    gemm: BlockGemm,
    /// The shift and the pitch.
    bundlings: [[u32; 2]; Linear::MAX_MATRICES],
    weight_stages: u32,
    weight_stage_bytes: u32,
    /// Up to the alignment of the maps.
    padding: [u32; 6],
}

pub(super) fn launch(
    stream: &mut dyn Dispatch,
    kernel: &Kernel,
    geometry: Geometry,
    tiling: Tiling,
    bundlings: &[Bundling],
    gemm: BlockGemm,
) -> Result<(), Error> {
    let mut params = Params { gemm, ..Params::zeroed() };
    for (index, (&Bundling { members, bytes, pitch }, matrix)) in
        bundlings.iter().zip(gemm.matrices).enumerate()
    {
        let (members, pitch) = (count(members), count(pitch));
        params.maps[index] = stream.encode_map(&TmaLayout {
            address: matrix.weights,
            extents: &[bytes as u64 / 2, (gemm.experts * matrix.columns / members).into()],
            strides: &[u64::from(members) * matrix.row_stride],
            box_extents: &[pitch / 2, HALF / members],
            is_swizzled: false,
        })?;
        params.bundlings[index] = [members.ilog2(), pitch];
        params.weight_stage_bytes = params.weight_stage_bytes.max(2 * HALF * pitch);
    }
    let fixed_bytes = fixed_shared_bytes(tiling.rows);
    params.weight_stages = ((SHARED_BYTES - fixed_bytes) / params.weight_stage_bytes).min(MOST_WEIGHT_STAGES);
    let shared_bytes = fixed_bytes + params.weight_stages * params.weight_stage_bytes;
    stream.launch(kernel, Geometry { shared_bytes, ..geometry }, &params)
}

#[cfg(test)]
mod tests {
    use gyre_ops::DType;

    use super::*;

    #[test]
    fn bundles_start_at_whole_granules_and_boxes_hold_a_skewed_step() {
        let of = |dtype, shape: [usize; 2]| Bundling::of(&TensorDesc::contiguous(dtype, &shape).unwrap());
        assert_eq!(of(DType::Q4_K, [4096, 7]), Some(Bundling { members: 1, bytes: 2304, pitch: 144 }));
        assert_eq!(of(DType::Q6_K, [4096, 7]), Some(Bundling { members: 1, bytes: 3360, pitch: 240 }));
        assert_eq!(of(DType::Q6_K, [768, 16]), Some(Bundling { members: 8, bytes: 5040, pitch: 240 }));
        assert_eq!(of(DType::Q8_0, [576, 4]), Some(Bundling { members: 4, bytes: 2448, pitch: 304 }));
        assert_eq!(of(DType::Q6_K, [768, 12]), None);
        assert_eq!(of(DType::MXFP4, [96, 16]), None);
    }
}
