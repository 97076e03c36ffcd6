//! Tensors: their type, shape and strides, the checks on those, and access to their data in host memory.

mod host;
mod refusal;
mod rule;

use std::fmt;

pub(crate) use self::host::{Tensor, TensorMut};
pub use self::refusal::Refusal;
use self::rule::Rule;
pub(crate) use self::rule::{by_stride, is_non_overlapping};
use crate::formats::DType;

/// Describes a tensor of up to four dimensions, innermost first, as ggml does.
///
/// A value of this type is consistent: its sizes do not overflow, its rows hold whole blocks, and every
/// block is aligned for its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorDesc {
    dtype: DType,
    shape: [usize; 4],
    strides: [usize; 4],
    alignment: usize,
}

impl TensorDesc {
    /// No kernel gains from a stricter alignment than this.
    pub const FULL_ALIGNMENT: usize = 16;

    /// A fully aligned tensor without gaps. Missing dimensions are 1.
    pub fn contiguous(dtype: DType, dimensions: &[usize]) -> Result<Self, Refusal> {
        let mut shape = [1; 4];
        shape
            .get_mut(..dimensions.len())
            .ok_or(Refusal::TooLarge { what: "the number of dimensions", found: dimensions.len(), limit: 4 })?
            .copy_from_slice(dimensions);
        let blocks = block_shape(dtype, shape);
        let mut strides = [dtype.block_bytes(); 4];
        for axis in 1..4 {
            strides[axis] =
                strides[axis - 1].checked_mul(blocks[axis - 1]).ok_or(Refusal::Overflow { shape })?;
        }
        Self::strided(dtype, shape, strides, 0)
    }

    /// A tensor with `strides` in bytes, which starts `offset` bytes after a fully aligned address.
    /// An address may stand for the offset. `strides[0]` steps from block to block.
    pub fn strided(
        dtype: DType,
        shape: [usize; 4],
        strides: [usize; 4],
        offset: usize,
    ) -> Result<Self, Refusal> {
        Refusal::check_width(shape[0], dtype.block_values())?;
        let alignment = 1 << (offset | Self::FULL_ALIGNMENT).trailing_zeros();
        let is_aligned = strides.iter().chain([&alignment]).all(|it| it.is_multiple_of(dtype.alignment()));
        Refusal::check_layout(is_aligned, "a tensor", "aligned for its type")?;
        let desc = Self { dtype, shape, strides, alignment };
        // Counting empty axes as 1 lets any product of dimensions be taken without a check.
        let values = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size.max(1)));
        match (values, desc.checked_span()) {
            (Some(values), Some(span)) if isize::try_from(values.max(span)).is_ok() => Ok(desc),
            _ => Err(Refusal::Overflow { shape }),
        }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Values along each axis.
    pub fn shape(&self) -> [usize; 4] {
        self.shape
    }

    /// Bytes between neighbours along each axis.
    pub fn strides(&self) -> [usize; 4] {
        self.strides
    }

    /// The first byte's address is a multiple of this power of two.
    pub fn alignment(&self) -> usize {
        self.alignment
    }

    /// Values in one row.
    pub fn width(&self) -> usize {
        self.shape[0]
    }

    /// Rows, over all outer axes.
    pub fn rows(&self) -> usize {
        self.shape[1..].iter().product()
    }

    /// Values in all.
    pub fn values(&self) -> usize {
        self.width() * self.rows()
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Bytes in one row without gaps.
    pub fn row_bytes(&self) -> usize {
        self.width() / self.dtype.block_values() * self.dtype.block_bytes()
    }

    /// Where row `row`, counted over all outer axes, starts.
    pub fn row_offset(&self, row: usize) -> usize {
        let [row, plane, volume] = self.coordinates(row);
        row * self.strides[1] + plane * self.strides[2] + volume * self.strides[3]
    }

    /// The indices of row `row` along the three outer axes.
    pub(crate) fn coordinates(&self, row: usize) -> [usize; 3] {
        let [_, rows, planes, _] = self.shape;
        [row % rows, row / rows % planes, row / (rows * planes)]
    }

    /// The row at these coordinates, when the tensor is broadcast along every axis.
    pub(crate) fn broadcast_row(&self, [row, plane, volume]: [usize; 3]) -> usize {
        let [_, rows, planes, volumes] = self.shape;
        (volume % volumes * planes + plane % planes) * rows + row % rows
    }

    /// Bytes from the first to the last, gaps included.
    pub fn span(&self) -> usize {
        self.checked_span().expect("the constructor checked the span")
    }

    /// Whether no row has a gap in it.
    pub fn has_contiguous_rows(&self) -> bool {
        self.is_contiguous_below(1)
    }

    /// Whether the values follow each other in order, without gaps.
    pub fn is_contiguous(&self) -> bool {
        self.is_contiguous_below(4)
    }

    /// Whether two tensors that start at one address have each value at the same place.
    pub fn has_layout_of(&self, other: &Self) -> bool {
        let steps_alike = |axis: usize| self.shape[axis] == 1 || self.strides[axis] == other.strides[axis];
        let both_dense = self.is_contiguous() && other.is_contiguous() && self.values() == other.values();
        self.dtype == other.dtype && (both_dense || self.shape == other.shape && (0..4).all(steps_alike))
    }

    /// A contiguous tensor of the same type and shape.
    pub(crate) fn compacted(&self) -> Result<Self, Refusal> {
        Self::contiguous(self.dtype, &self.shape)
    }

    fn is_contiguous_below(&self, axes: usize) -> bool {
        let mut bytes = self.dtype.block_bytes();
        self.is_empty()
            || block_shape(self.dtype, self.shape).into_iter().zip(self.strides).take(axes).all(
                |(size, stride)| {
                    let follows = size == 1 || stride == bytes;
                    bytes = bytes.saturating_mul(size);
                    follows
                },
            )
    }

    fn checked_span(&self) -> Option<usize> {
        if self.is_empty() {
            return Some(0);
        }
        let mut axes = block_shape(self.dtype, self.shape).into_iter().zip(self.strides);
        axes.try_fold(self.dtype.block_bytes(), |span, (size, stride)| {
            span.checked_add((size - 1).checked_mul(stride)?)
        })
    }

    pub(crate) fn operand(&self, name: &'static str) -> Rule<'_> {
        Rule { desc: self, name }
    }
}

fn block_shape(dtype: DType, mut shape: [usize; 4]) -> [usize; 4] {
    shape[0] /= dtype.block_values();
    shape
}

impl fmt::Display for TensorDesc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let used = self.shape.iter().rposition(|&size| size != 1).map_or(1, |axis| axis + 1);
        write!(f, "{}{:?}", self.dtype, &self.shape[..used])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contiguous_block_tensors_step_by_blocks() {
        let desc = TensorDesc::contiguous(DType::Q4_0, &[64, 3, 2]).unwrap();
        assert_eq!(desc.strides(), [18, 36, 108, 216]);
        assert_eq!((desc.span(), desc.rows(), desc.row_offset(4)), (216, 6, 144));
        assert!(desc.is_contiguous());
        assert_eq!(desc.to_string(), "q4_0[64, 3, 2]");
    }

    #[test]
    fn a_view_knows_its_gaps_and_alignment() {
        let desc = TensorDesc::strided(DType::F32, [3, 2, 1, 1], [4, 40, 0, 0], 24).unwrap();
        assert_eq!((desc.span(), desc.alignment()), (52, 8));
        assert!(desc.has_contiguous_rows() && !desc.is_contiguous());
    }

    #[test]
    fn values_that_share_memory_are_noticed() {
        let is_distinct = |strides| {
            TensorDesc::strided(DType::F32, [3, 2, 1, 1], strides, 0)
                .unwrap()
                .operand("it")
                .distinct()
                .is_ok()
        };
        assert!(is_distinct([4, 12, 0, 0]) && is_distinct([8, 4, 0, 0]));
        assert!(!is_distinct([4, 8, 0, 0]) && !is_distinct([4, 0, 0, 0]));
    }

    #[test]
    fn inconsistent_tensors_are_refused() {
        let partial_block = TensorDesc::contiguous(DType::Q8_0, &[33]);
        assert_eq!(partial_block, Err(Refusal::Width { width: 33, group: 32 }));
        let misaligned = TensorDesc::strided(DType::F32, [1; 4], [4; 4], 1);
        assert!(matches!(misaligned, Err(Refusal::Layout { .. })));
        assert!(matches!(TensorDesc::contiguous(DType::I8, &[1; 5]), Err(Refusal::TooLarge { .. })));
        for shape in [[usize::MAX, 1, 1, 1], [1 << 31, 1 << 31, 1, 1], [0, 1 << 40, 1 << 40, 1]] {
            assert_eq!(TensorDesc::contiguous(DType::F32, &shape), Err(Refusal::Overflow { shape }));
        }
    }
}
