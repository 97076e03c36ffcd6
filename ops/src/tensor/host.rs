//! Tensors in host memory, as the references read and write them: row by row, with any strides.

use bytemuck::{Pod, pod_read_unaligned};

use super::TensorDesc;
use crate::formats::{DType, encode_values};

#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    pub desc: &'a TensorDesc,
    pub bytes: &'a [u8],
}

pub(crate) struct TensorMut<'a> {
    pub desc: &'a TensorDesc,
    pub bytes: &'a mut [u8],
}

fn block_offsets(desc: &TensorDesc, row: usize) -> impl Iterator<Item = usize> + use<> {
    let (start, step) = (desc.row_offset(row), desc.strides()[0]);
    (0..desc.width() / desc.dtype().block_values()).map(move |block| start + block * step)
}

impl<'a> Tensor<'a> {
    /// Value `index` of a contiguous tensor.
    pub fn at<T: Pod>(self, index: usize) -> T {
        pod_read_unaligned(&self.bytes[index * size_of::<T>()..][..size_of::<T>()])
    }

    /// The bytes of a contiguous row.
    pub fn row_bytes(self, row: usize) -> &'a [u8] {
        &self.bytes[self.desc.row_offset(row)..][..self.desc.row_bytes()]
    }

    /// The bytes of any row, without its gaps.
    pub fn gather(self, row: usize) -> Vec<u8> {
        let size = self.desc.dtype().block_bytes();
        block_offsets(self.desc, row).flat_map(|offset| &self.bytes[offset..][..size]).copied().collect()
    }

    pub fn row(self, row: usize) -> Vec<f32> {
        let (dtype, mut values) = (self.desc.dtype(), vec![0.0; self.desc.width()]);
        if self.desc.strides()[0] == dtype.block_bytes() && !values.is_empty() {
            dtype.decode(self.row_bytes(row), &mut values);
        } else {
            dtype.decode(&self.gather(row), &mut values);
        }
        values
    }

    /// The I32 or I64 index at these coordinates, if it is below `count`. The outer axes are broadcast.
    pub fn index_below(self, count: usize, [column, row, plane]: [usize; 3]) -> Option<usize> {
        let start = self.desc.row_offset(self.desc.broadcast_row([row, plane, 0]));
        let rest = Self { bytes: &self.bytes[start + column * self.desc.strides()[0]..], ..self };
        let index: i64 = if self.desc.dtype() == DType::I64 { rest.at(0) } else { rest.at::<i32>(0).into() };
        usize::try_from(index).ok().filter(|&index| index < count)
    }
}

impl TensorMut<'_> {
    /// The inverse of [`Tensor::gather`].
    pub fn scatter(&mut self, row: usize, blocks: &[u8]) {
        let blocks = blocks.chunks_exact(self.desc.dtype().block_bytes());
        for (offset, block) in block_offsets(self.desc, row).zip(blocks) {
            self.bytes[offset..][..block.len()].copy_from_slice(block);
        }
    }

    pub fn set_row(&mut self, row: usize, values: &[f32]) {
        self.scatter(row, &encode_values(self.desc.dtype(), values));
    }
}
