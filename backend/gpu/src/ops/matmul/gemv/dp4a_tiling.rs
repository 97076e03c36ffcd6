//! How `gemv_fused_dp4a` shares out a layer and lays out its shared memory. `fused_dp4a_params.cuh` has the terms.

use super::tiling::ACT_BLOCK;
use super::*;
use crate::ops::args::{FusedDp4aMatrix, FusedDp4aParams};

pub const THREADS: usize = 512;
const WARPS: usize = THREADS / WARP as usize;
const PAIR: usize = 2;
const PARTIAL_LANES: usize = 16;
/// The partials that a CTA computes at a time.
const ROUND_PARTIALS: usize = THREADS / PARTIAL_LANES;
/// Of a CTA. A layer with more gets more CTAs than run at once.
const MAX_PARTIAL_BYTES: usize = 12 << 10;
/// The choices for a pair's partials, as shifts. Of those that take equally long, the first is used.
const PARTIAL_SHIFTS: [usize; 4] = [1, 2, 0, 3];
/// How many numbers of waves of CTAs are tried, from the least on.
const WAVE_CHOICES: usize = 3;
/// What packing a K tile of activations is taken to cost, in iterations of the mainloop.
const PACKING_ITERATIONS: usize = 2;

/// What is tiled.
pub struct Problem<'a> {
    /// With a GLU, only the gate's.
    pub weights: &'a [TensorDesc],
    pub has_glu: bool,
    /// Rows of activations that share the weights, and the most that the kernel takes.
    pub m: usize,
    pub max_m: usize,
    /// GEMVs with CTAs of their own: one for each expert in use.
    pub gemvs: usize,
}

pub struct Tiling {
    /// The kernel's argument, with its sizes alone.
    pub params: FusedDp4aParams,
    /// For each GEMV.
    pub ctas: usize,
    pub shared_bytes: usize,
}

impl Problem<'_> {
    fn pair_columns(&self) -> usize {
        if self.has_glu { 1 } else { PAIR }
    }

    fn pairs(&self, weights: &TensorDesc) -> usize {
        weights.shape()[1].div_ceil(self.pair_columns())
    }

    fn partial_bytes(&self) -> usize {
        self.max_m * PAIR * size_of::<f32>()
    }

    /// A whole number of rounds.
    fn max_partials(&self) -> usize {
        MAX_PARTIAL_BYTES / self.partial_bytes()
    }

    /// The pairs that a CTA takes of each matrix, so that about `ctas` CTAs each read as many bytes.
    fn cta_pairs(&self, ctas: usize) -> Vec<usize> {
        let mut shares = vec![1; self.weights.len()];
        let pairs = |index: usize, shares: &[usize]| self.pairs(&self.weights[index]).div_ceil(shares[index]);
        for _ in shares.len()..ctas {
            let bytes = |&index: &usize| pairs(index, &shares) * self.weights[index].row_bytes();
            let longest = (0..shares.len()).max_by_key(bytes).expect("a layer has a matrix");
            shares[longest] += 1;
        }
        (0..shares.len()).map(|index| pairs(index, &shares).min(self.max_partials())).collect()
    }

    /// The tiling that ends soonest. A CTA takes the registers of a whole compute unit on most cards.
    pub fn tile(&self, props: &DeviceProps) -> Option<Tiling> {
        let caps = props.target.caps();
        let resident = props.sm_count as usize * caps.compute_units;
        let pairs: usize = self.weights.iter().map(|it| self.pairs(it)).sum();
        let least_waves = (pairs.div_ceil(self.max_partials()) * self.gemvs).div_ceil(resident);
        let choices = (least_waves..least_waves + WAVE_CHOICES).flat_map(|waves| {
            let cta_pairs = self.cta_pairs(waves * resident / self.gemvs);
            PARTIAL_SHIFTS.map(|shift| self.tile_as(&cta_pairs, shift, caps.shared_bytes))
        });
        let time = |(tiling, iterations): &(Tiling, usize)| {
            (tiling.ctas * self.gemvs).div_ceil(resident) * iterations
        };
        choices.flatten().min_by_key(time).map(|(tiling, _)| tiling)
    }

    /// With the iterations that the longest CTA takes. None if shared memory is too small.
    fn tile_as(&self, cta_pairs: &[usize], partial_shift: usize, room: usize) -> Option<(Tiling, usize)> {
        let (&Self { weights, has_glu, m, max_m, .. }, pair_lanes) = (self, PARTIAL_LANES << partial_shift);
        let rounds = (cta_pairs.iter().max()? << partial_shift).div_ceil(ROUND_PARTIALS);
        let partials = Some(rounds * ROUND_PARTIALS).filter(|&it| it <= self.max_partials())?;
        let acts_offset = max_m * WARPS * size_of::<f32>() + partials * self.partial_bytes();
        // Quants end in 16 bytes of scales. For 16-bit weights, activations stay F32.
        let act_block_bytes = if weights[0].dtype().is_block() { ACT_BLOCK + 16 } else { 4 * ACT_BLOCK };
        let (act_blocks, fitting) =
            (weights[0].width() / ACT_BLOCK, (room - acts_offset) / (m * act_block_bytes));
        let k_tile_act_blocks =
            Some(if act_blocks <= fitting { act_blocks } else { fitting - fitting % pair_lanes })
                .filter(|&it| it > 0)?;

        let mut matrices = [FusedDp4aMatrix { first_cta: u32::MAX, ..Zeroable::zeroed() }; 3];
        let (mut ctas, mut results) = (0, 0);
        for ((matrix, weights), &cta_pairs) in matrices.iter_mut().zip(weights).zip(cta_pairs) {
            let n = weights.shape()[1];
            *matrix = FusedDp4aMatrix {
                row_stride: weights.strides()[1] as u64,
                expert_stride: weights.strides()[2] as u64,
                first_result: results as u64,
                columns: count(n),
                cta_columns: count(cta_pairs * self.pair_columns()),
                first_cta: count(ctas),
                block_bytes: count(weights.row_bytes() / act_blocks),
                format: weights.dtype().id(),
                ..*matrix
            };
            (ctas, results) = (ctas + self.pairs(weights).div_ceil(cta_pairs), results + n * m);
        }
        let act_pitch = k_tile_act_blocks * act_block_bytes;
        let params = FusedDp4aParams {
            matrices,
            rows: count(m),
            act_blocks: count(act_blocks),
            k_tile_act_blocks: count(k_tile_act_blocks),
            partial_shift: count(partial_shift),
            acts_offset: count(acts_offset),
            act_pitch: count(act_pitch),
            has_glu: has_glu.into(),
            ..Zeroable::zeroed()
        };
        let iterations = rounds * act_blocks.div_ceil(pair_lanes)
            + PACKING_ITERATIONS * act_blocks.div_ceil(k_tile_act_blocks);
        Some((Tiling { params, ctas, shared_bytes: acts_offset + m * act_pitch }, iterations))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::route::Int8Route;

    #[test]
    fn ctas_cover_any_layer_within_shared_memory_and_fill_the_card() {
        for (card, sm_count, resident) in [("sm_61", 10, 10), ("gfx1030", 40, 80), ("gfx942", 304, 304)] {
            let props = DeviceProps {
                target: card.parse().unwrap(),
                sm_count,
                bytes_per_microsecond: 0,
                l2_bytes: 0,
                int8_route: Int8Route::Dp4a,
                own_route: Int8Route::Dp4a,
                tuned: Default::default(),
            };
            let layers: [&[(DType, usize)]; 4] = [
                &[(DType::Q4_K, 8192), (DType::Q4_K, 1024), (DType::Q6_K, 1025)],
                &[(DType::Q2_K, 262_144), (DType::Q8_0, 3)],
                &[(DType::Q6_K, 151_936)],
                &[(DType::F16, 8192)],
            ];
            for (layer, k) in layers.into_iter().flat_map(|it| [256, 4096, 28_672, 65_536].map(|k| (it, k))) {
                let weights: Vec<_> =
                    layer.iter().map(|&(dtype, n)| TensorDesc::contiguous(dtype, &[k, n]).unwrap()).collect();
                for m in [1, 4] {
                    let problem = Problem { weights: &weights, has_glu: false, m, max_m: m, gemvs: 1 };
                    let Tiling { params, ctas, shared_bytes } = problem.tile(&props).unwrap();
                    assert!(shared_bytes <= props.target.caps().shared_bytes, "{card}: {params:?}");
                    assert!(
                        10 * ctas >= 9 * ctas.next_multiple_of(resident),
                        "{card}: {ctas} for {params:?}"
                    );
                    let mut next = 0;
                    for matrix in &params.matrices[..layer.len()] {
                        assert_eq!(matrix.first_cta, next);
                        next += matrix.columns.div_ceil(matrix.cta_columns);
                        let partials = (matrix.cta_columns as usize / PAIR) << params.partial_shift;
                        assert!(
                            4 * m * (WARPS + PAIR * partials.next_multiple_of(2))
                                <= params.acts_offset as usize
                        );
                    }
                    assert_eq!(next as usize, ctas);
                }
            }
        }
    }
}
