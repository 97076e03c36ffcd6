//! Grouped W4A8 as operands of the quantized kernels: Q4_0's nibbles, with separate tensors of scales and zero points.

use gyre_ops::W4a8;
use gyre_ops::w4a8::{DEFAULT_ZERO_POINT, MAX_ZERO_POINT};

use super::*;
use crate::formats::quants::NibblesWithZeroPoints;
use crate::formats::{SUB_BLOCK_LEN, Scales};
use crate::ops::matmul::driver::{cost, run};

const QUANT_BYTES: usize = SUB_BLOCK_LEN / 2;

pub(in crate::ops) fn plan(layer: W4a8, signature: &Signature) -> Kernel {
    let run = move |call: Call| {
        let operands = W4a8Operands::new(layer, call.signature.inputs(), call.operands.inputs)?;
        with_simd!(call.level, |simd| run(&QuantizedMatmul { simd, operands }, call))
    };
    Kernel::new(cost(signature), run).named("w4a8")
}

/// The operands of [`gyre_ops::Op::W4a8`].
struct W4a8Operands<'a> {
    quants: &'a [u8],
    scales: &'a [u8],
    f16_scales: bool,
    /// Empty if there are none.
    zero_points: &'a [u8],
    bias: Option<&'a [f32]>,
    expert_ids: Option<&'a [i32]>,
    activations: &'a [f32],
    /// Consecutive output rows that read one row of activations.
    sharing_rows: usize,
    /// The base-2 logarithm of the sub-blocks in a group.
    group_shift: u32,
    k: usize,
    n: usize,
    experts: usize,
}

impl<'a> W4a8Operands<'a> {
    fn new(layer: W4a8, descs: &[TensorDesc], data: &[&'a [u8]]) -> Result<Self, Refusal> {
        let (descs, data) = (layer.inputs(descs)?, layer.inputs(data)?);
        let [_, n, experts, _] = descs.codes.shape();
        let [k, rows_per_token, ..] = descs.activations.shape();
        Ok(W4a8Operands {
            quants: data.codes,
            scales: data.scales,
            f16_scales: descs.scales.dtype() == DType::F16,
            zero_points: data.zero_points.unwrap_or_default(),
            bias: data.bias.map(cast_slice),
            expert_ids: data.expert_ids.map(cast_slice),
            activations: cast_slice(data.activations),
            sharing_rows: descs.expert_ids.map_or(1, |ids| ids.width() / rows_per_token),
            group_shift: (layer.group / SUB_BLOCK_LEN).ilog2(),
            k,
            n,
            experts,
        })
    }
}

/// The weights of one output column.
#[derive(Clone, Copy)]
struct Row<'a> {
    quants: &'a [u8],
    /// As bytes, which hold either type.
    scales: &'a [u8],
    /// Empty if there are none.
    zero_points: &'a [u8],
}

/// The bytes for a sub-block in one of its row's tables.
///
/// # Safety
///
/// The table must have `BYTES` bytes for every `1 << SHIFT` sub-blocks of the row.
#[inline(always)]
unsafe fn entry<'a, const SHIFT: u32, const BYTES: usize>(
    position: SubBlockIndex<Row<'a>>,
    table: impl Fn(Row<'a>) -> &'a [u8],
) -> [u8; BYTES] {
    // SAFETY: a position lies within its row, all of which the table covers.
    unsafe { *table(position.row).as_chunks().0.get_unchecked(position.index >> SHIFT) }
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

impl<'a> QuantizedOperands for W4a8Operands<'a> {
    type Row = Row<'a>;
    type Kind = NibblesWithZeroPoints;

    const BYTES_PER_ACTIVATION_BLOCK: usize = SUB_BLOCKS * QUANT_BYTES;

    #[inline(always)]
    fn sub_blocks(&self) -> usize {
        self.k / SUB_BLOCK_LEN
    }

    #[inline(always)]
    fn n(&self) -> usize {
        self.n
    }

    fn group(&self) -> usize {
        SUB_BLOCK_LEN << self.group_shift
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        let id = self.expert_ids.map_or(0, |ids| ids[row]);
        usize::try_from(id).ok().filter(|&expert| expert < self.experts)
    }

    fn activations(&self, row: usize) -> &[f32] {
        &self.activations[row / self.sharing_rows * self.k..][..self.k]
    }

    #[inline(always)]
    fn bias(&self, matrix: usize) -> Option<&[f32]> {
        self.bias.map(|bias| &bias[matrix * self.n..][..self.n])
    }

    #[inline(always)]
    fn row(&self, matrix: usize, column: usize) -> Row<'a> {
        let (row, sub_blocks) = (matrix * self.n + column, self.sub_blocks());
        let groups = sub_blocks >> self.group_shift;
        let scale_bytes = groups * if self.f16_scales { 2 } else { 4 };
        let zero_points = if self.zero_points.is_empty() { 0 } else { groups };
        Row {
            quants: &self.quants[row * sub_blocks * QUANT_BYTES..][..sub_blocks * QUANT_BYTES],
            scales: &self.scales[row * scale_bytes..][..scale_bytes],
            zero_points: &self.zero_points[row * zero_points..][..zero_points],
        }
    }

    #[inline(always)]
    fn bytes(&self, row: Row<'a>) -> &[u8] {
        row.quants
    }

    #[inline(always)]
    fn quants<S: Simd>(&self, simd: S, position: impl Fn(usize) -> SubBlockIndex<Row<'a>>) -> [S::Vector; 2] {
        // SAFETY: the row has quants for each sub-block.
        simd.nibbles(
            simd.gather_segments(|at| unsafe { entry::<0, QUANT_BYTES>(position(at), |row| row.quants) }),
        )
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, position: impl Fn(usize) -> SubBlockIndex<Row<'a>>) -> Scales<S> {
        Scales::with_offsets(self.group_scales(simd, &position), self.zero_points(simd, &position))
    }
}

impl<'a> W4a8Operands<'a> {
    #[inline(always)]
    fn group_scales<S: Simd>(
        &self,
        simd: S,
        position: impl Fn(usize) -> SubBlockIndex<Row<'a>>,
    ) -> S::Vector {
        with_constant!(self.group_shift, |SHIFT| if self.f16_scales {
            // SAFETY: the row has two bytes of scale for each group.
            let bytes = |at| unsafe { entry::<SHIFT, 2>(position(at), |row| row.scales) };
            simd.gather_f16(|at| f16::from_ne_bytes(bytes(at)))
        } else {
            // SAFETY: the row has four bytes of scale for each group.
            simd.gather(|at| i32::from_ne_bytes(unsafe { entry::<SHIFT, 4>(position(at), |row| row.scales) }))
        })
    }

    #[inline(always)]
    fn zero_points<S: Simd>(&self, simd: S, position: impl Fn(usize) -> SubBlockIndex<Row<'a>>) -> S::Vector {
        if self.zero_points.is_empty() {
            return simd.splat(DEFAULT_ZERO_POINT.into());
        }
        let stored = with_constant!(self.group_shift, |SHIFT| {
            // SAFETY: there are zero points, so the row has one for each group.
            simd.gather(|at| unsafe { entry::<SHIFT, 1>(position(at), |row| row.zero_points) }[0].into())
        });
        simd.min_i32(stored, simd.splat(MAX_ZERO_POINT.into()))
    }
}
