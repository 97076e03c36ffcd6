//! The fused decode GEMV without tensor cores, for GGUF and 16-bit weights.

use gyre_ops::linear::Epilogue;

use super::dp4a_tiling::{Problem, THREADS, Tiling};
use super::tiling::ACT_BLOCK;
use super::*;
use crate::arch::tuned::GgufKernel;
use crate::ops::args::{ExpertIds, FusedDp4aParams, Glu};
use crate::ops::formats::check_alignment;
use crate::ops::matmul::MatmulCandidate;
use crate::ops::matmul::problem::{address, boxed, is_decode, tuned_kernel};
use crate::ops::matmul::streaming::VECTOR_BYTES;

/// The kernels' largest M. With more rows, the dot products take longer than reading the weights.
const MAX_ROWS: [usize; 2] = [1, 4];
const FLOAT16: &[DType] = &[DType::F16, DType::BF16];

pub const CANDIDATE: MatmulCandidate = MatmulCandidate {
    requires: |caps| caps.stream_k && !caps.has_mma_sync(),
    kernels: |_| format_sets().flat_map(|formats| MAX_ROWS.map(|max_m| kernel(formats, max_m))).collect(),
    plan: |props, signature| boxed(Decode::of(signature).and_then(|decode| Gemv::plan(props, decode))),
};

fn format_sets() -> impl Iterator<Item = &'static [DType]> {
    [FLOAT16].into_iter().chain(formats::sets(&[]))
}

fn kernel(formats: &'static [DType], max_m: usize) -> Kernel {
    let is_float16 = formats == FLOAT16;
    Kernel::new("gemv_fused_dp4a", vec![("FLOAT16_WEIGHTS", is_float16.into()), ("ROWS", count(max_m))])
        .taking(if is_float16 { &[] } else { formats })
}

fn can_read(weights: &TensorDesc) -> bool {
    let [k, n, experts, _] = weights.shape();
    k.max(n).max(experts) <= MAX_WIDTH
        && k.is_multiple_of(ACT_BLOCK)
        && check_alignment("the weights", weights).is_ok()
        && (weights.dtype().is_block() || has_aligned_rows(weights, VECTOR_BYTES))
}

struct Gemv {
    layer: Linear,
    kernel: Kernel,
    geometry: Geometry,
    /// Without the addresses.
    params: FusedDp4aParams,
}

impl Gemv {
    fn plan(props: &DeviceProps, Decode { layer, inputs, activation_stride }: Decode<'_>) -> Option<Self> {
        let Inputs { weights, activations, residual, expert_ids, .. } = inputs;
        let (first, has_glu) = (&weights[0], matches!(layer.epilogue, Epilogue::Gated(_)));
        let (m, gemvs) = expert_ids.map_or((activations.rows(), 1), |ids| (1, ids.values()));
        let max_m = MAX_ROWS.into_iter().find(|&max_m| m <= max_m)?;
        let formats = format_sets().find(|set| weights.iter().all(|it| set.contains(&it.dtype())))?;
        // A bare matmul runs here too, so that a layer has the same bits whether or not its residual is fused.
        let suits = is_decode(props.target.caps(), &inputs)
            && tuned_kernel(props, &inputs).is_none_or(|it| it == GgufKernel::GemvFusedDp4a)
            && gemvs > 0
            && weights.iter().all(|it| can_read(it) && (!has_glu || it.has_layout_of(first)));
        if !suits {
            return None;
        }
        let weights = if has_glu { &weights[..1] } else { weights };
        let Tiling { params, ctas, shared_bytes } =
            Problem { weights, has_glu, m, max_m, gemvs }.tile(props)?;
        let (glu, clamp) = Glu::clamped(layer)?;
        Some(Self {
            layer,
            kernel: kernel(formats, max_m),
            geometry: Geometry {
                grid: [ctas, gemvs, 1].map(count),
                block: count(THREADS),
                shared_bytes: count(shared_bytes),
            },
            params: FusedDp4aParams {
                expert_ids: expert_ids
                    .map_or(Some(Zeroable::zeroed()), |ids| ExpertIds::of(ids, activations).ok())?,
                activation_stride,
                residual_stride: residual.map_or(0, |residual| residual.strides()[1] as u64),
                experts: count(first.shape()[2]),
                epsilon: layer.norm.unwrap_or(0.0),
                glu,
                clamp,
                ..params
            },
        })
    }
}

impl Launcher for Gemv {
    fn kernels(&self) -> Vec<Kernel> {
        vec![self.kernel.clone()]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let Inputs { weights, activations, norm_weights, biases, residual, expert_ids, .. } =
            self.layer.inputs(at.inputs)?;
        let mut params = FusedDp4aParams {
            expert_ids: ExpertIds { ids: address(expert_ids), ..self.params.expert_ids },
            results: at.outputs[0],
            activations: *activations,
            norm_weights: address(norm_weights),
            residual: address(residual),
            ..self.params
        };
        for (index, (matrix, &data)) in params.matrices.iter_mut().zip(weights).enumerate() {
            (matrix.data, matrix.biases[0]) = ([data; 2], address(biases.get(index)));
        }
        if let Epilogue::Gated(_) = self.layer.epilogue {
            (params.matrices[0].data[1], params.matrices[0].biases[1]) = (weights[1], address(biases.get(1)));
        }
        stream.launch(&self.kernel, self.geometry, &params)
    }
}
