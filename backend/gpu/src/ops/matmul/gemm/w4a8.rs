//! Grouped W4A8 on tensor cores, as a layer of `gemm_int8`.

use gyre_ops::W4a8;

use super::*;
use crate::ops::args::{ExpertIds, GroupTensors};
use crate::ops::moe::sort;

/// Up to this many rows, the GEMV on DP4A reads the weights once.
const MAX_GEMV_ROWS: usize = 4;

/// But for the sort, which the other matmuls have too.
pub fn catalog(target: &Target) -> Vec<Kernel> {
    let groups = W4a8::GROUPS.into_iter().filter(|_| runs_on(&target.caps()));
    let kernels = groups.flat_map(|group| Mainloop::W4a8 { group: count(group) }.catalog(target));
    kernels.filter(|kernel| *kernel != sort::kernel()).collect()
}

fn runs_on(caps: &Caps) -> bool {
    caps.stream_k && caps.mma.is_some()
}

/// The layer whose one matrix is the codes.
fn as_layer<T: Copy>(op: W4a8, inputs: &[T]) -> Result<(Linear, Vec<T>), Refusal> {
    let named = op.inputs(inputs)?;
    let inputs = [named.codes, named.activations].into_iter().chain(named.bias).chain(named.expert_ids);
    Ok((Linear { bias: op.bias, experts: op.experts, ..Linear::PLAIN }, inputs.collect()))
}

pub struct W4a8Gemm {
    op: W4a8,
    has_f16_scales: bool,
    gemm: Gemm,
}

impl W4a8Gemm {
    /// None where DP4A is faster or must do.
    pub fn plan(props: &DeviceProps, signature: &Signature, op: W4a8) -> Result<Option<Self>, Refusal> {
        let gyre_ops::w4a8::Inputs { codes, activations, scales, expert_ids, .. } =
            op.inputs(signature.inputs())?;
        let (m, experts) = (signature.output().rows(), codes.shape()[2]);
        let suits = runs_on(&props.target.caps())
            && m > if op.experts { experts.max(MAX_GEMV_ROWS) } else { MAX_GEMV_ROWS }
            && is_fully_aligned(&codes)
            && is_fully_aligned(&activations)
            && is_one_matrix(&codes);
        if !suits {
            return Ok(None);
        }
        let (layer, mut inputs) = as_layer(op, signature.inputs())?;
        if !op.experts {
            inputs[1] = TensorDesc::contiguous(DType::F32, &[activations.width(), m])?;
        }
        let mainloop = Mainloop::W4a8 { group: count(op.group) };
        let ids = expert_ids.map(|ids| ExpertIds::of(&ids, &activations)).transpose()?;
        let row_bytes = mainloop.row_bytes(&activations) * m.div_ceil(activations.rows());
        let layout = Layout::new(&codes, &inputs[1], ids, row_bytes)?;
        let sizes = mainloop.tile_sizes(&props.target.caps());
        let gemm = Gemm::new(props, layer, &inputs, layout, m, mainloop, sizes)?;
        Ok(gemm.map(|gemm| Self { op, has_f16_scales: scales.dtype() == DType::F16, gemm }))
    }
}

impl Launcher for W4a8Gemm {
    fn kernels(&self) -> Vec<Kernel> {
        self.gemm.kernels()
    }

    fn scratch_bytes(&self) -> usize {
        self.gemm.scratch_bytes()
    }

    fn zeroed_bytes(&self) -> usize {
        self.gemm.zeroed_bytes()
    }

    fn pdl_inputs(&self) -> &[usize] {
        self.gemm.pdl_inputs()
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let named = self.op.inputs(at.inputs)?;
        let tensors = GroupTensors {
            scales: named.scales,
            zero_points: named.zero_points.unwrap_or(0),
            has_f16_scales: self.has_f16_scales.into(),
            ..Zeroable::zeroed()
        };
        self.gemm.launch_passes(
            stream,
            &Addresses { inputs: &as_layer(self.op, at.inputs)?.1, ..*at },
            tensors,
        )
    }
}
