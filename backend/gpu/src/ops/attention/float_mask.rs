//! F32 masks for the tensor-core kernels, which read F16. The mask is downcast before the main kernel. After it, the
//! F32 kernel recomputes any tile with a row that the rounding changed, such as one that is -1e9 throughout.

use gyre_ops::attention::Inputs;

use super::*;
use crate::ops::args::{AttentionMaskF16Params, AttentionParams};
use crate::ops::formats::outer_strides;

const THREADS: u32 = 128;

pub const KERNEL: Kernel = Kernel::new("attention_mask_f16", Vec::new());

pub struct FloatMask {
    /// With offsets in place of the addresses in scratch.
    params: AttentionMaskF16Params,
    blocks: usize,
    /// The marks' strides for queries, planes and volumes.
    mark_strides: [u64; 3],
    fixup: MainPlan,
    fixup_params: AttentionParams,
}

/// The mask's shape without its padding rows or broadcast rows.
fn distinct_shape(problem: &Problem, mask: &TensorDesc) -> [usize; 4] {
    let [width, _, planes, volumes] = mask.shape();
    [width, if mask.strides()[1] == 0 { 1 } else { problem.sizes.queries }, planes, volumes]
}

/// The same problem with an F16 mask. None unless the mask alone determines which keys a row attends to, and with what
/// bias.
pub fn with_f16_mask(problem: &Problem) -> Option<Problem> {
    let mask = problem.inputs.mask.filter(|_| problem.is_plain() && !problem.op.causal)?;
    let dense = TensorDesc::contiguous(DType::F16, &distinct_shape(problem, &mask)).ok()?;
    let (mut shape, mut strides) = (dense.shape(), dense.strides());
    if shape[1] == 1 {
        (shape[1], strides[1]) = (problem.sizes.queries, 0);
    }
    let mask = Some(TensorDesc::strided(DType::F16, shape, strides, dense.alignment()).ok()?);
    (dense.rows() <= MAX_BLOCKS).then_some(Problem { inputs: Inputs { mask, ..problem.inputs }, ..*problem })
}

impl FloatMask {
    /// For a problem that [`with_f16_mask`] takes.
    pub fn plan(props: &DeviceProps, problem: &Problem, scratch: &mut Scratch) -> Result<Self, Refusal> {
        let mask = problem.inputs.mask.expect("the problem has a mask");
        let [width, rows, planes, volumes] = distinct_shape(problem, &mask);
        let blocks = rows * planes * volumes;
        let params = AttentionMaskF16Params {
            strides: outer_strides(&mask),
            f16_mask: scratch.reserve(size_of::<u16>() * width * blocks),
            marks: scratch.reserve(blocks),
            width: count(width),
            rows: count(rows),
            planes: count(planes),
            ..Zeroable::zeroed()
        };
        let mark_strides = [usize::from(rows > 1), rows, rows * planes].map(|stride| stride as u64);
        let fixup = float::plan(props, problem);
        Ok(Self {
            params,
            blocks,
            mark_strides,
            fixup_params: AttentionParams::new(problem, fixup.tile_rows)?,
            fixup,
        })
    }

    pub fn kernels(&self) -> [Kernel; 2] {
        [KERNEL, self.fixup.kernel.clone()]
    }

    /// Returns the address of the F16 mask.
    pub fn downcast(&self, stream: &mut dyn Dispatch, mask: u64, scratch: u64) -> Result<u64, Error> {
        let (f16_mask, marks) = (scratch + self.params.f16_mask, scratch + self.params.marks);
        let params = AttentionMaskF16Params { mask, f16_mask, marks, ..self.params };
        stream.launch(&KERNEL, blocks(self.blocks, THREADS), &params).map(|()| f16_mask)
    }

    pub fn fix_up(
        &self,
        stream: &mut dyn Dispatch,
        inputs: Inputs<u64>,
        results: u64,
        scratch: u64,
    ) -> Result<(), Error> {
        let workspace = Workspace {
            marks: scratch + self.params.marks,
            mark_strides: self.mark_strides,
            ..Zeroable::zeroed()
        };
        (self.fixup.launch)(stream, &self.fixup.kernel, self.fixup_params.at(inputs, results), workspace)
    }
}
