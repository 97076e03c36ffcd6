//! The INT8 GEMVs, which tile and stream their weights as `gemv_mma` does for one row.

use super::quantize::MAX_NORM_WIDTH;
use super::*;
use crate::arch::Caps;
use crate::ops::args::{ExpertIds, GemvMmaParams, Glu, Int8GemvFusedParams, Int8GemvMmaParams, Int8Params};
use crate::ops::matmul::gemv::tiling::{ACT_BLOCK, Problem, Tiling, fewest_stages};
use crate::ops::matmul::problem::address;

pub const ONE_ROW: Kernel = Kernel::new("int8_gemv_fused", Vec::new());
pub const FEW_ROWS: Kernel = Kernel::new("int8_gemv_mma", Vec::new());
/// That kernel's most rows. Each CTA tile reads them all, which with more costs as much as split-K in a GEMM.
const MAX_M: usize = 24;
/// Where its sums end in shared memory.
const SUMS_END: usize = 256 + 2 * MAX_M * 36 * size_of::<i32>();
/// Each token-expert pair reads its weights anew. With a pair for every so many experts, a tenth of that is repeated,
/// which costs as much as the launches that sort the pairs for the GEMM.
const EXPERTS_PER_PAIR: usize = 4;
/// Each pair needs a few SMs.
const MAX_PAIRS: usize = 64;

pub fn runs_on(caps: &Caps) -> bool {
    caps.has_mma_sync()
}

pub fn can_stream(weights: &TensorDesc) -> bool {
    let [k, n, ..] = weights.shape();
    k.is_multiple_of(ACT_BLOCK) && n <= MAX_WIDTH && is_fully_aligned(weights) && !weights.is_empty()
}

/// The whole layer in one launch, for one row or for the experts of a few tokens.
pub struct OneRow {
    op: Op,
    geometry: Geometry,
    pdl_inputs: Vec<usize>,
    /// With experts, none.
    streamed_input: Option<usize>,
    /// Without the addresses.
    params: Int8GemvFusedParams,
}

impl OneRow {
    pub fn plan(props: &DeviceProps, op: Op, layer: &Layer<TensorDesc>) -> Option<Self> {
        let (caps, Layer { weights, activations, expert_ids, .. }) = (props.target.caps(), layer);
        let [k, _, experts, _] = weights[0].shape();
        let [slots, tokens, ..] = expert_ids.map_or([1, activations.rows(), 1, 1], |ids| ids.shape());
        let suits = runs_on(&caps)
            && slots * tokens > 0
            && (tokens == 1 || slots * tokens <= (experts / EXPERTS_PER_PAIR).min(MAX_PAIRS))
            && weights.iter().all(can_stream)
            && activations.dtype() == DType::F32
            && is_fully_aligned(activations)
            && layer.norm.is_none_or(|(_, weights)| is_fully_aligned(&weights) && k <= MAX_NORM_WIDTH)
            && !layer.scales.is_empty()
            && !layer.has_four_bits
            && !layer.rescales();
        let ids = expert_ids.map_or(Some(Zeroable::zeroed()), |ids| ExpertIds::of(&ids, activations).ok())?;
        let Tiling { params, ctas, threads, shared_bytes } =
            suits.then(|| problem(layer, slots * tokens).tile(props))??;
        let gemv = GemvMmaParams {
            expert_ids: ids,
            activation_stride: activations.row_bytes() as u64,
            experts: u32::try_from(experts).ok()?,
            epsilon: layer.norm.map_or(0.0, |(epsilon, _)| epsilon),
            glu: Glu::of(layer.epilogue)?,
            ..params
        };
        let (group, normalizer) = layer.rotation();
        // A layer with experts has no input between the norm's weights and the ids.
        let ids_index = expert_ids.map(|_| weights.len() + 1 + usize::from(layer.norm.is_some()));
        Some(Self {
            op,
            geometry: Geometry {
                grid: [ctas, slots, tokens].map(count),
                block: threads,
                shared_bytes: count(shared_bytes),
            },
            pdl_inputs: (0..weights.len()).chain(ids_index).collect(),
            streamed_input: expert_ids.is_none().then_some(0),
            params: Int8GemvFusedParams { gemv, group, normalizer, ..Zeroable::zeroed() },
        })
    }
}

impl Launcher for OneRow {
    fn kernels(&self) -> Vec<Kernel> {
        vec![ONE_ROW]
    }

    fn pdl_inputs(&self) -> &[usize] {
        &self.pdl_inputs
    }

    fn streamed_input(&self) -> Option<usize> {
        self.streamed_input
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let layer = Layer::of(self.op, at.inputs)?;
        let mut gemv = GemvMmaParams {
            expert_ids: ExpertIds { ids: layer.expert_ids.unwrap_or(0), ..self.params.gemv.expert_ids },
            results: at.outputs[0],
            activations: layer.activations,
            norm_weights: layer.norm.map_or(0, |(_, weights)| weights),
            residual: layer.residual.unwrap_or(0),
            ..with_neighbours(self.params.gemv, at.neighbours)
        };
        bind_matrices(&mut gemv, &layer);
        let scales = [0, 1, 2].map(|index| address(layer.scales.get(index)));
        stream.launch(&ONE_ROW, self.geometry, &Int8GemvFusedParams { gemv, scales, ..self.params })
    }
}

fn bind_matrices(gemv: &mut GemvMmaParams, layer: &Layer<u64>) {
    for (index, (matrix, &data)) in gemv.matrices.iter_mut().zip(&layer.weights).enumerate() {
        (matrix.data, matrix.biases[0]) = ([data; 2], address(layer.biases.get(index)));
    }
    if layer.has_glu() {
        (gemv.matrices[0].data[1], gemv.matrices[0].biases[1]) =
            (layer.weights[1], address(layer.biases.get(1)));
    }
}

fn problem(layer: &Layer<TensorDesc>, gemvs: usize) -> Problem<'_> {
    let has_glu = layer.has_glu();
    Problem { weights: if has_glu { &layer.weights[..1] } else { &layer.weights }, has_glu, m: 1, gemvs }
}

/// The launch of `int8_gemv_mma`, which takes the place of a GEMM.
pub struct FewRows {
    geometry: Geometry,
    /// Without the addresses.
    tiling: GemvMmaParams,
}

impl FewRows {
    /// For `m` rows of quants that are aligned to 16 bytes.
    pub fn plan(props: &DeviceProps, layer: &Layer<TensorDesc>, m: usize) -> Option<Self> {
        let caps = props.target.caps();
        let suits = runs_on(&caps)
            && m <= MAX_M
            && layer.expert_ids.is_none()
            && layer.weights.iter().all(can_stream);
        let Tiling { params, ctas, threads, shared_bytes } =
            suits.then(|| problem(layer, 1).tile_as(props, false, 1, fewest_stages(&caps)))??;
        // The sums lie where `gemv_mma` has its partials and its row, which may be too little.
        let extra = SUMS_END.saturating_sub(params.stages_offset as usize);
        let shared_bytes = Some(shared_bytes + extra).filter(|&bytes| bytes <= caps.shared_bytes)?;
        Some(Self {
            geometry: Geometry { shared_bytes: count(shared_bytes), ..blocks(ctas, threads) },
            tiling: GemvMmaParams {
                experts: 1,
                stages_offset: params.stages_offset + count(extra),
                ..params
            },
        })
    }

    pub fn launch(
        &self,
        stream: &mut dyn Dispatch,
        layer: &Layer<u64>,
        gemm: Int8Params,
        neighbours: Neighbours,
    ) -> Result<(), Error> {
        let mut gemv = with_neighbours(self.tiling, neighbours);
        bind_matrices(&mut gemv, layer);
        stream.launch(&FEW_ROWS, self.geometry, &Int8GemvMmaParams { gemv, gemm })
    }
}

fn with_neighbours(gemv: GemvMmaParams, neighbours: Neighbours) -> GemvMmaParams {
    GemvMmaParams {
        is_hazard_free: neighbours.is_hazard_free.into(),
        next_weights: gemv.next_weights.at(neighbours),
        ..gemv
    }
}
