//! Weight formats as the kernels read them, and conversions between types.
//!
//! To the matmul kernels a block format is a sequence of *sub-blocks* of 32 integer quants, each with one or two
//! scales. A new format is one implementation of [`BlockFormat`] in the file of its family, and serves every ISA level.

pub(crate) mod activations;
mod codebook;
pub(crate) mod convert;
pub(crate) mod four_bit;
mod i_quants;
mod k_quants;
mod legacy;
pub(crate) mod prefetch;
mod q2_k_gemv;
mod q6_k_gemv;
pub(crate) mod quantize;
pub(crate) mod quants;
mod ternary;
mod tq2_0_gemv;
mod unpack;

use std::mem::offset_of;
use std::ptr;

use bytemuck::{bytes_of, cast, cast_slice, pod_read_unaligned};
use gyre_ops::formats::Block;

use self::activations::ActivationBlock;
use self::prefetch::GemvPrefetcher;
use self::quants::QuantKind;
use crate::simd::{Int8Dot, Segment, Simd, array};

/// Values in a sub-block.
pub(crate) const SUB_BLOCK_LEN: usize = 32;

/// The neighbouring output columns that a GEMV kernel computes together: one for each lane of a segment.
pub(crate) const GEMV_COLUMNS: usize = 4;

/// The results of a GEMV's accumulator, each of whose segments has a lane for each column.
#[inline(always)]
pub(crate) fn column_sums<S: Simd>(acc: S::Vector) -> [f32; GEMV_COLUMNS] {
    let segments: &[[f32; GEMV_COLUMNS]] = cast_slice(bytes_of(&acc));
    array(|column| segments.iter().map(|segment| segment[column]).sum())
}

/// The results of a GEMV that has a whole accumulator for each column.
#[inline(always)]
fn lane_totals<S: Simd>(simd: S, acc: [S::Vector; GEMV_COLUMNS]) -> [f32; GEMV_COLUMNS] {
    let [a, b, c, d] = simd.transpose(acc);
    column_sums::<S>(simd.add_f32(simd.add_f32(a, b), simd.add_f32(c, d)))
}

/// Sub-block `index` of a GGUF block.
#[derive(Clone, Copy)]
pub(crate) struct SubBlockRef<'a, B> {
    pub(crate) block: &'a B,
    pub(crate) index: usize,
}

impl<B: Block> SubBlockRef<'_, B> {
    /// Sixteen of the GGUF block's bytes, from `offset` on.
    #[inline(always)]
    fn segment(self, offset: usize) -> Segment {
        assert!(offset <= size_of::<B>() - size_of::<Segment>());
        // SAFETY: the bytes lie within the block, which is plain data, and a segment needs no alignment.
        unsafe { *ptr::from_ref(self.block).wrapping_byte_add(offset).cast() }
    }
}

/// How to unpack a GGUF block with vectors. The kernels choose which sub-block each segment or lane reads.
pub(crate) trait BlockFormat: Block + Sync {
    type Kind: QuantKind;

    /// Segment `i` of the two results has the first and the last sixteen quants of `sub_block(i)`, a byte each.
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2];

    /// Lane `i` has the scales of `sub_block(i)`. The lanes of a segment have the same index in their blocks, and all
    /// indices lie in one activation block.
    ///
    /// The default reads a block of 32 that starts with an F16 scale, followed by an F16 offset if its kind has one.
    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        const { assert!(Self::VALUES == SUB_BLOCK_LEN && matches!(Self::F16_SCALES, [0] | [0, 2])) };
        let bytes = |lane: usize| bytes_of(sub_block(lane).block);
        if const { Self::Kind::HAS_OFFSETS } {
            let [scales, offsets] = simd.f16_pairs(simd.gather(|lane| pod_read_unaligned(&bytes(lane)[..4])));
            Scales::with_offsets(scales, offsets)
        } else {
            Scales::without_offsets(simd, simd.gather_f16(|lane| pod_read_unaligned(&bytes(lane)[..2])))
        }
    }

    /// The dot products of rows of weights with one row of activations, if the format has a faster way on this ISA
    /// level than the shared GEMV.
    #[inline(always)]
    fn gemv<S: Int8Dot>(
        _simd: S,
        _rows: [&[Self]; GEMV_COLUMNS],
        _x_blocks: &[ActivationBlock],
        _: &mut GemvPrefetcher,
    ) -> Option<[f32; GEMV_COLUMNS]> {
        None
    }
}

/// What turns quants into weights, for each of a sub-block's [`QuantKind::SCALES`].
pub(crate) struct Scales<S: Simd> {
    /// F32.
    pub(crate) scales: [S::Vector; 2],
    /// Integer zero points or F32 offsets, if [`QuantKind::CENTERING`] calls for them.
    pub(crate) offsets: [S::Vector; 2],
}

impl<S: Simd> Scales<S> {
    #[inline(always)]
    pub(crate) fn without_offsets(simd: S, scales: S::Vector) -> Self {
        Self::with_offsets(scales, simd.zero())
    }

    #[inline(always)]
    fn of_halves(simd: S, scales: [S::Vector; 2]) -> Self {
        Scales { scales, offsets: [simd.zero(); 2] }
    }

    #[inline(always)]
    pub(crate) fn with_offsets(scales: S::Vector, offsets: S::Vector) -> Self {
        Scales { scales: [scales; 2], offsets: [offsets; 2] }
    }
}
