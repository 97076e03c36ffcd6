//! Reading and writing rows of any layout, and the ops that only move, convert or order values.

use std::collections::HashSet;

use bytemuck::pod_read_unaligned;
use half::{bf16, f16};

use super::Tensor;
use crate::{DType, Op, Signature, TensorDesc, formats, sort_key};

/// The indices of row `row` along the three outer axes.
pub(super) fn coordinates(desc: &TensorDesc, row: usize) -> [usize; 3] {
    let [_, rows, planes, _] = desc.shape();
    [row % rows, row / rows % planes, row / (rows * planes)]
}

/// The row at `place`, if the tensor repeats along every axis.
pub(super) fn tiled_row(desc: &TensorDesc, [row, plane, volume]: [usize; 3]) -> usize {
    let [_, rows, planes, volumes] = desc.shape();
    (volume % volumes * planes + plane % planes) * rows + row % rows
}

fn block_offsets(desc: &TensorDesc, row: usize) -> impl Iterator<Item = usize> + use<> {
    let (start, step) = (desc.row_offset(row), desc.strides()[0]);
    (0..desc.width() / desc.dtype().block_values()).map(move |block| start + block * step)
}

fn gather(tensor: Tensor<'_>, row: usize) -> Vec<u8> {
    let size = tensor.desc.dtype().block_bytes();
    block_offsets(tensor.desc, row).flat_map(|offset| &tensor.bytes[offset..][..size]).copied().collect()
}

pub(super) fn scatter(desc: &TensorDesc, row: usize, blocks: &[u8], output: &mut [u8]) {
    for (offset, block) in block_offsets(desc, row).zip(blocks.chunks_exact(desc.dtype().block_bytes())) {
        output[offset..][..block.len()].copy_from_slice(block);
    }
}

fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let count = bytes.len() / dtype.block_bytes() * dtype.block_values();
    let desc = TensorDesc::contiguous(dtype, &[count]).expect("the bytes are in memory");
    Tensor { desc: &desc, bytes }.row(0)
}

pub(super) fn row_values(tensor: Tensor<'_>, row: usize) -> Vec<f32> {
    decode(tensor.desc.dtype(), &gather(tensor, row))
}

/// The number at `place` in a tensor that repeats, if a table of `rows` rows has such a row.
pub(super) fn row_number(
    numbers: Tensor<'_>,
    [column, row, plane]: [usize; 3],
    rows: usize,
) -> Option<usize> {
    let desc = numbers.desc;
    let bytes =
        &numbers.bytes[desc.row_offset(tiled_row(desc, [row, plane, 0])) + column * desc.strides()[0]..];
    let number: i64 = match desc.dtype() {
        DType::I64 => pod_read_unaligned(&bytes[..8]),
        _ => pod_read_unaligned::<i32>(&bytes[..4]).into(),
    };
    usize::try_from(number).ok().filter(|&number| number < rows)
}

pub(super) fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    let each = values.iter().copied();
    match dtype {
        DType::F32 => each.flat_map(f32::to_ne_bytes).collect(),
        DType::F16 => each.flat_map(|value| f16::from_f32(value).to_ne_bytes()).collect(),
        DType::BF16 => each.flat_map(|value| bf16::from_f32(value).to_ne_bytes()).collect(),
        DType::I32 => each.flat_map(|value| (value as i32).to_ne_bytes()).collect(),
        _ => {
            let mut bytes = vec![0; values.len() / dtype.block_values() * dtype.block_bytes()];
            let pairs = values.as_chunks().0.iter().zip(bytes.chunks_mut(dtype.block_bytes()));
            pairs.for_each(|(values, block)| formats::encode(dtype, values, block));
            bytes
        }
    }
}

pub(super) fn run(signature: &Signature, inputs: &[Tensor<'_>], output: &mut [u8]) {
    let (source, result) = (inputs[0], signature.output());
    let (from, to) = (source.desc.dtype(), result.dtype());
    let convert = |bytes: Vec<u8>| if from == to { bytes } else { encode(to, &decode(from, &bytes)) };
    let mut each_row = |make: &dyn Fn(usize, [usize; 3]) -> Vec<u8>| {
        (0..result.rows()).for_each(|row| scatter(result, row, &make(row, coordinates(result, row)), output));
    };
    match signature.op() {
        Op::Copy { .. } => {
            let all = convert((0..source.desc.rows()).flat_map(|row| gather(source, row)).collect());
            each_row(&|row, _| all[row * result.row_bytes()..][..result.row_bytes()].to_vec());
        }
        Op::Repeat { .. } => each_row(&|_, place| {
            gather(source, tiled_row(source.desc, place)).repeat(result.width() / source.desc.width())
        }),
        Op::Concat { axis: 0 } => each_row(&|row, _| [gather(source, row), gather(inputs[1], row)].concat()),
        Op::Concat { axis } => each_row(&|_, mut place| {
            let part = usize::from(place[axis - 1] >= source.desc.shape()[axis]);
            place[axis - 1] -= part * source.desc.shape()[axis];
            gather(inputs[part], tiled_row(inputs[part].desc, place))
        }),
        Op::ArgSort { descending, count } => each_row(&|row, _| {
            let values = row_values(source, row);
            let mut order: Vec<usize> = (0..values.len()).collect();
            order.sort_by_key(|&index| sort_key(values[index], descending));
            order[..count].iter().flat_map(|&index| (index as i32).to_ne_bytes()).collect()
        }),
        Op::LastRows => each_row(&|_, [row, plane, _]| {
            let mut later = HashSet::new();
            let mut numbers = vec![-1; result.width()];
            for (column, kept) in numbers.iter_mut().enumerate().rev() {
                let number = row_number(source, [column, row, plane], usize::MAX);
                *kept = number.filter(|&number| later.insert(number)).map_or(-1, |number| number as i64);
            }
            numbers
                .iter()
                .flat_map(|number| number.to_le_bytes().into_iter().take(to.block_bytes()))
                .collect()
        }),
        Op::SetRows | Op::SetDistinctRows => {
            for row in 0..source.desc.rows() {
                let place @ [_, plane, volume] = coordinates(source.desc, row);
                if let Some(number) = row_number(inputs[1], place, result.shape()[1]) {
                    let target = tiled_row(result, [number, plane, volume]);
                    scatter(result, target, &convert(gather(source, row)), output);
                }
            }
        }
        op => unreachable!("{} is no move", op.name()),
    }
}
