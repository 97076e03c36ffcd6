//! Grouped W4A8 as a source of blocks: Q4_0's nibbles, with the scales and zero points in tensors of their own.

use bytemuck::cast_slice;
use gyre_ops::w4a8::{DEFAULT_ZERO_POINT, MAX_ZERO_POINT};
use gyre_ops::{DType, Refusal, Signature, TensorDesc, W4a8};
use half::f16;

use super::codes::NibblesWithZeros;
use super::{BLOCK, BlockProduct, Factors, Place, SPAN_BLOCKS, Source};
use crate::ops::kernel::{Call, Kernel};
use crate::ops::matmul::{cost, run};
use crate::simd::{Simd, with_simd};

const CODE_BYTES: usize = BLOCK / 2;

pub(in crate::ops) fn plan(layer: W4a8, signature: &Signature) -> Kernel {
    let run = move |call: Call| {
        let source = Grouped::new(layer, call.signature.inputs(), call.operands.inputs)?;
        with_simd!(call.level, |simd| run(&BlockProduct { simd, source }, call))
    };
    Kernel::new(cost(signature), run).named("w4a8")
}

/// The operands of [`gyre_ops::Op::W4a8`].
pub(crate) struct Grouped<'a> {
    codes: &'a [u8],
    scales: &'a [u8],
    f16_scales: bool,
    /// Empty if there are none.
    zero_points: &'a [u8],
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

impl<'a> Grouped<'a> {
    pub(crate) fn new(layer: W4a8, descs: &[TensorDesc], data: &[&'a [u8]]) -> Result<Self, Refusal> {
        let (descs, data) = (layer.inputs(descs)?, layer.inputs(data)?);
        let [_, outputs, experts, _] = descs.codes.shape();
        let [inputs, rows_per_token, ..] = descs.activations.shape();
        Ok(Grouped {
            codes: data.codes,
            scales: data.scales,
            f16_scales: descs.scales.dtype() == DType::F16,
            zero_points: data.zero_points.unwrap_or_default(),
            bias: data.bias.map(cast_slice),
            expert_ids: data.expert_ids.map(cast_slice),
            activations: cast_slice(data.activations),
            sharing_rows: descs.expert_ids.map_or(1, |ids| ids.width() / rows_per_token),
            group_shift: (layer.group / BLOCK).ilog2(),
            inputs,
            outputs,
            experts,
        })
    }
}

/// One output's weights.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    codes: &'a [u8],
    /// As bytes, which hold either type.
    scales: &'a [u8],
    /// Empty if there are none.
    zero_points: &'a [u8],
}

/// The bytes for a block in one of its row's tables.
///
/// # Safety
///
/// The table must have `BYTES` bytes for every `1 << SHIFT` blocks of the row.
#[inline(always)]
unsafe fn entry<'a, const SHIFT: u32, const BYTES: usize>(
    place: Place<Row<'a>>,
    table: impl Fn(Row<'a>) -> &'a [u8],
) -> [u8; BYTES] {
    // SAFETY: a place lies within its row, all of which the table covers.
    unsafe { *table(place.row).as_chunks().0.get_unchecked(place.block >> SHIFT) }
}

/// Evaluates `$body` with `$shift` as a constant, so that the compiler sees which lanes share a group and
/// loads it once.
macro_rules! with_constant {
    ($value:expr, |$shift:ident| $body:expr) => {
        match $value {
            0 => {
                const $shift: u32 = 0;
                $body
            }
            1 => {
                const $shift: u32 = 1;
                $body
            }
            _ => {
                const $shift: u32 = 2;
                $body
            }
        }
    };
}

impl<'a> Source for Grouped<'a> {
    type Row = Row<'a>;
    type Codes = NibblesWithZeros;

    const SPAN_BYTES: usize = SPAN_BLOCKS * CODE_BYTES;

    #[inline(always)]
    fn blocks(&self) -> usize {
        self.inputs / BLOCK
    }

    #[inline(always)]
    fn outputs(&self) -> usize {
        self.outputs
    }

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
    fn row(&self, matrix: usize, column: usize) -> Row<'a> {
        let (row, blocks) = (matrix * self.outputs + column, self.blocks());
        let groups = blocks >> self.group_shift;
        let scale_bytes = groups * if self.f16_scales { 2 } else { 4 };
        let zero_points = if self.zero_points.is_empty() { 0 } else { groups };
        Row {
            codes: &self.codes[row * blocks * CODE_BYTES..][..blocks * CODE_BYTES],
            scales: &self.scales[row * scale_bytes..][..scale_bytes],
            zero_points: &self.zero_points[row * zero_points..][..zero_points],
        }
    }

    #[inline(always)]
    fn bytes(&self, row: Row<'a>) -> &[u8] {
        row.codes
    }

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, block: impl Fn(usize) -> Place<Row<'a>>) -> [S::Vector; 2] {
        // SAFETY: the row has codes for each block.
        simd.nibbles(simd.gather_segments(|at| unsafe { entry::<0, CODE_BYTES>(block(at), |row| row.codes) }))
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S, block: impl Fn(usize) -> Place<Row<'a>>) -> Factors<S> {
        Factors::shifted(self.scales(simd, &block), self.zeros(simd, &block))
    }
}

impl<'a> Grouped<'a> {
    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, block: impl Fn(usize) -> Place<Row<'a>>) -> S::Vector {
        with_constant!(self.group_shift, |SHIFT| if self.f16_scales {
            // SAFETY: the row has two bytes of scale for each group.
            let bytes = |at| unsafe { entry::<SHIFT, 2>(block(at), |row| row.scales) };
            simd.gather_f16(|at| f16::from_ne_bytes(bytes(at)))
        } else {
            // SAFETY: the row has four bytes of scale for each group.
            simd.gather(|at| i32::from_ne_bytes(unsafe { entry::<SHIFT, 4>(block(at), |row| row.scales) }))
        })
    }

    #[inline(always)]
    fn zeros<S: Simd>(&self, simd: S, block: impl Fn(usize) -> Place<Row<'a>>) -> S::Vector {
        if self.zero_points.is_empty() {
            return simd.splat(DEFAULT_ZERO_POINT.into());
        }
        let stored = with_constant!(self.group_shift, |SHIFT| {
            // SAFETY: there are zero points, so the row has one for each group.
            simd.gather(|at| unsafe { entry::<SHIFT, 1>(block(at), |row| row.zero_points) }[0].into())
        });
        simd.min_i32(stored, simd.splat(MAX_ZERO_POINT.into()))
    }
}
