//! The checks that shape rules are written in.

use super::{Refusal, TensorDesc, block_shape};
use crate::formats::DType;

/// States what an op needs of one operand, and names that operand in a refusal.
#[derive(Clone, Copy)]
pub(crate) struct Rule<'a> {
    pub(super) desc: &'a TensorDesc,
    pub(super) name: &'static str,
}

impl Rule<'_> {
    fn holds(self, holds: bool, refusal: Refusal) -> Result<Self, Refusal> {
        if holds { Ok(self) } else { Err(refusal) }
    }

    pub fn typed(self, allowed: &[DType]) -> Result<Self, Refusal> {
        let found = self.desc.dtype;
        self.holds(allowed.contains(&found), Refusal::Type { operand: self.name, found })
    }

    pub fn shaped(self, expected: [usize; 4]) -> Result<Self, Refusal> {
        let found = self.desc.shape;
        self.holds(found == expected, Refusal::Shape { operand: self.name, expected, found })
    }

    /// Any shape will do that holds `count` values.
    pub fn counting(self, count: usize) -> Result<Self, Refusal> {
        if self.desc.values() == count { Ok(self) } else { self.shaped([count, 1, 1, 1]) }
    }

    pub fn contiguous(self) -> Result<Self, Refusal> {
        self.holds(self.desc.is_contiguous(), Refusal::Layout { operand: self.name, required: "contiguous" })
    }

    pub fn contiguous_rows(self) -> Result<Self, Refusal> {
        let refusal = Refusal::Layout { operand: self.name, required: "contiguous within each row" };
        self.holds(self.desc.has_contiguous_rows(), refusal)
    }

    /// It broadcasts to `shape`: a whole number of repeats fills each axis.
    pub fn tiling(self, shape: [usize; 4]) -> Result<Self, Refusal> {
        let found = self.desc.shape;
        let fills = shape.iter().zip(found).all(|(whole, part)| whole.is_multiple_of(part));
        self.holds(fills, Refusal::Shape { operand: self.name, expected: shape, found })
    }

    /// No two of its values share a byte.
    pub fn distinct(self) -> Result<Self, Refusal> {
        let TensorDesc { dtype, shape, strides, .. } = *self.desc;
        let holds = self.desc.is_empty()
            || is_non_overlapping(&block_shape(dtype, shape), strides, dtype.block_bytes());
        self.holds(
            holds,
            Refusal::Layout { operand: self.name, required: "free of values that share memory" },
        )
    }

    /// It holds `count` contiguous F32 values, in any shape.
    pub fn f32_vector(self, count: usize) -> Result<Self, Refusal> {
        self.typed(&[DType::F32])?.counting(count)?.contiguous()
    }

    /// An inner product over zero values is more likely a mistake than a wish for zeros.
    pub fn wide(self) -> Result<Self, Refusal> {
        self.holds(
            self.desc.width() > 0,
            Refusal::Layout { operand: self.name, required: "at least one value wide" },
        )
    }
}

/// Whether each axis steps over all that the finer axes cover, so that no two items of `bytes` bytes overlap.
pub(crate) fn is_non_overlapping<const N: usize>(sizes: &[usize], strides: [usize; N], bytes: usize) -> bool {
    let nest = |covered, (stride, size)| (stride >= covered).then(|| covered + (size - 1) * stride);
    by_stride(sizes, strides).try_fold(bytes, nest).is_some()
}

/// The stride and size of each axis that has more than one item, the finest first.
pub(crate) fn by_stride<const N: usize>(
    sizes: &[usize],
    strides: [usize; N],
) -> impl Iterator<Item = (usize, usize)> {
    let mut axes: [_; N] = std::array::from_fn(|axis| (strides[axis], sizes.get(axis).copied().unwrap_or(1)));
    axes.sort_unstable();
    axes.into_iter().filter(|&(_, size)| size > 1)
}
