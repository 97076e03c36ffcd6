//! Grouped W4A8 as a source of blocks: Q4_0's nibbles, with the scales and zero points in tensors of their own.

use bytemuck::cast_slice;
use gyre_ops::w4a8::{DEFAULT_ZERO_POINT, MAX_ZERO_POINT};
use gyre_ops::{DType, Refusal, TensorDesc, W4a8};
use half::f16;

use super::{BLOCK, BlockProduct, Codes, Source};
use crate::simd::{Segment, Simd};

enum Scales<'a> {
    F16(&'a [f16]),
    F32(&'a [f32]),
}

/// The operands of [`gyre_ops::Op::W4a8`].
pub(crate) struct Grouped<'a> {
    codes: &'a [Segment],
    scales: Scales<'a>,
    zero_points: Option<&'a [u8]>,
    bias: Option<&'a [f32]>,
    expert_ids: Option<&'a [i32]>,
    activations: &'a [f32],
    /// Consecutive output rows that read one row of activations.
    sharing_rows: usize,
    /// A group is two to this power of blocks.
    group_shift: u32,
    inputs: usize,
    outputs: usize,
    experts: usize,
}

pub(crate) fn product<'a, S>(
    simd: S,
    layer: W4a8,
    descs: &[TensorDesc],
    data: &[&'a [u8]],
) -> Result<BlockProduct<S, Grouped<'a>>, Refusal> {
    let (descs, data) = (layer.inputs(descs)?, layer.inputs(data)?);
    let [_, outputs, experts, _] = descs.codes.shape();
    let [inputs, rows_per_token, ..] = descs.activations.shape();
    let source = Grouped {
        codes: data.codes.as_chunks().0,
        scales: match descs.scales.dtype() {
            DType::F16 => Scales::F16(cast_slice(data.scales)),
            _ => Scales::F32(cast_slice(data.scales)),
        },
        zero_points: data.zero_points,
        bias: data.bias.map(cast_slice),
        expert_ids: data.expert_ids.map(cast_slice),
        activations: cast_slice(data.activations),
        sharing_rows: descs.expert_ids.map_or(1, |ids| ids.width() / rows_per_token),
        group_shift: (layer.group / BLOCK).ilog2(),
        inputs,
        outputs,
        experts,
    };
    Ok(BlockProduct { simd, source, inputs, outputs })
}

impl Grouped<'_> {
    #[inline(always)]
    fn group_of(&self, (first_block, block): (usize, usize)) -> usize {
        (first_block + block) >> self.group_shift
    }
}

impl Source for Grouped<'_> {
    /// The number of the row's first block.
    type Row = usize;

    const CODES: Codes = Codes::NibblesWithZeros;

    fn group(&self) -> usize {
        BLOCK << self.group_shift
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        let id = self.expert_ids.map_or(0, |ids| ids[row]);
        usize::try_from(id).ok().filter(|&expert| expert < self.experts)
    }

    fn activations(&self, row: usize) -> &[f32] {
        &self.activations[row / self.sharing_rows * self.inputs..][..self.inputs]
    }

    #[inline(always)]
    fn bias(&self, matrix: usize) -> Option<&[f32]> {
        self.bias.map(|bias| &bias[matrix * self.outputs..][..self.outputs])
    }

    #[inline(always)]
    fn row(&self, matrix: usize, column: usize) -> usize {
        (matrix * self.outputs + column) * (self.inputs / BLOCK)
    }

    #[inline(always)]
    fn address(&self, row: usize, block: usize) -> *const u8 {
        self.codes.as_ptr().wrapping_add(row + block).cast()
    }

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, block: impl Fn(usize) -> (usize, usize)) -> [S::Vector; 2] {
        simd.nibbles(simd.gather_segments(|at| self.codes[block(at).0 + block(at).1]))
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, block: impl Fn(usize) -> (usize, usize)) -> S::Vector {
        match self.scales {
            Scales::F16(scales) => simd.gather_f16(|at| scales[self.group_of(block(at))]),
            Scales::F32(scales) => simd.gather(|at| bytemuck::cast(scales[self.group_of(block(at))])),
        }
    }

    #[inline(always)]
    fn zeros<S: Simd>(&self, simd: S, block: impl Fn(usize) -> (usize, usize)) -> S::Vector {
        match self.zero_points {
            Some(zeros) => simd.gather(|at| zeros[self.group_of(block(at))].min(MAX_ZERO_POINT).into()),
            None => simd.splat(DEFAULT_ZERO_POINT.into()),
        }
    }
}
