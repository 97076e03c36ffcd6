//! The fused INT8 layer for one row, or for the experts of a few tokens. It is tiled as `gemv_mma` is.

use super::tiling::{ACT_BLOCK, Problem, Tiling};
use super::*;
use crate::arch::Caps;
use crate::ops::args::{ExpertIds, GemvMmaParams, Glu, Int8GemvFusedParams};
use crate::ops::matmul::int8::{Layer, MAX_NORM_WIDTH, knob};
use crate::ops::matmul::problem::address;

pub const KERNEL: Kernel = Kernel::new("int8_gemv_fused", Vec::new());
/// Each token-expert pair reads its weights anew. With a pair for every so many experts, a tenth of that is repeated,
/// which costs as much as the launches that sort the pairs for the GEMM.
const EXPERTS_PER_PAIR: usize = 4;

pub fn runs_on(caps: &Caps) -> bool {
    caps.mma.is_some() && caps.cp_async
}

pub fn can_stream(weights: &TensorDesc) -> bool {
    let [k, n, ..] = weights.shape();
    k.is_multiple_of(ACT_BLOCK) && n <= MAX_WIDTH && is_fully_aligned(weights) && !weights.is_empty()
}

pub struct Gemv {
    op: Op,
    geometry: Geometry,
    pdl_inputs: Vec<usize>,
    /// With experts, none.
    streamed_input: Option<usize>,
    prefetched_span: u64,
    /// Without the addresses.
    params: Int8GemvFusedParams,
}

impl Gemv {
    pub fn plan(props: &DeviceProps, op: Op, layer: &Layer<TensorDesc>) -> Option<Self> {
        let (caps, Layer { weights, activations, expert_ids, .. }) = (props.target.caps(), layer);
        let ([k, _, experts, _], has_glu) = (weights[0].shape(), layer.has_glu());
        let [slots, tokens, ..] = expert_ids.map_or([1, activations.rows(), 1, 1], |ids| ids.shape());
        let suits = runs_on(&caps)
            && (tokens == 1
                || knob("PAIRS", tokens).map_or(
                    slots * tokens <= (experts / EXPERTS_PER_PAIR).min(props.sm_count as usize),
                    |it| it == 1 && experts > 1,
                ))
            && weights.iter().all(can_stream)
            && activations.dtype() == DType::F32
            && is_fully_aligned(activations)
            && layer.norm.is_none_or(|(_, weights)| is_fully_aligned(&weights) && k <= MAX_NORM_WIDTH)
            && !layer.scales.is_empty()
            && !layer.rescales();
        let problem = Problem {
            weights: if has_glu { &weights[..1] } else { weights },
            has_glu,
            m: 1,
            gemvs: slots * tokens,
        };
        let Tiling { params, ctas, threads, shared_bytes } = suits.then(|| problem.tile(props))??;
        let gemv = GemvMmaParams {
            expert_ids: expert_ids
                .map_or(Some(Zeroable::zeroed()), |ids| ExpertIds::of(&ids, activations).ok())?,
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
            prefetched_span: caps.tuning.prefetched_span,
            params: Int8GemvFusedParams { gemv, group, normalizer, ..Zeroable::zeroed() },
        })
    }
}

impl Launcher for Gemv {
    fn kernels(&self) -> Vec<Kernel> {
        vec![KERNEL]
    }

    fn pdl_inputs(&self) -> &[usize] {
        &self.pdl_inputs
    }

    fn streamed_input(&self) -> Option<usize> {
        self.streamed_input
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let layer = Layer::of(self.op, at.inputs)?;
        let Neighbours { is_hazard_free, next_weights: [next_weights, next_bytes] } = at.neighbours;
        let mut gemv = GemvMmaParams {
            expert_ids: ExpertIds { ids: layer.expert_ids.unwrap_or(0), ..self.params.gemv.expert_ids },
            results: at.outputs[0],
            activations: layer.activations,
            norm_weights: layer.norm.map_or(0, |(_, weights)| weights),
            residual: layer.residual.unwrap_or(0),
            is_hazard_free: is_hazard_free.into(),
            next_weights,
            next_bytes: next_bytes.min(self.prefetched_span) as u32,
            ..self.params.gemv
        };
        for (index, (matrix, &data)) in gemv.matrices.iter_mut().zip(&layer.weights).enumerate() {
            (matrix.data, matrix.biases[0]) = ([data; 2], address(layer.biases.get(index)));
        }
        if layer.has_glu() {
            (gemv.matrices[0].data[1], gemv.matrices[0].biases[1]) =
                (layer.weights[1], address(layer.biases.get(1)));
        }
        let scales = [0, 1, 2].map(|index| address(layer.scales.get(index)));
        stream.launch(&KERNEL, self.geometry, &Int8GemvFusedParams { gemv, scales, ..self.params })
    }
}
