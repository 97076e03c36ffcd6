//! Gathering rows of a table by index.

use super::matmul::index_below;
use super::*;

/// Which row of the table is row `row` of [`Op::GetRows`], if any.
pub fn table_row(table: &TensorDesc, indices: &TensorDesc, index_bytes: &[u8], row: usize) -> Option<usize> {
    let height = table.shape()[1];
    index_below(height, indices, index_bytes, row).map(|index| row / indices.width() * height + index)
}

// | `get_rows` | table, row indices | |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("get_rows", |_| Ok(Op::GetRows))];

pub(super) struct GetRows;

impl Definition for GetRows {
    fn properties(&self) -> Properties {
        // Equal values, whatever the sign of a zero.
        Properties::new("get_rows").tolerance(0.0)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [table, indices] = exactly(inputs)?;
        let [width, _, planes, volumes] = table.shape();
        let dtype = if table.dtype() == DType::I32 { DType::I32 } else { DType::F32 };
        let types = match table.dtype() {
            DType::I32 => &[DType::I32],
            found if found.is_block() => DType::BLOCKS,
            _ => DType::FLOAT_WEIGHTS,
        };
        table.operand("the table").typed(types)?.contiguous_rows()?;
        let rule = indices.operand("the row indices").typed(&[DType::I32])?.contiguous_rows()?;
        rule.shaped([indices.width(), planes, volumes, 1])?;
        TensorDesc::contiguous(dtype, &[width, indices.width(), planes, volumes])
    }

    fn cost(&self, signature: &Signature) -> Cost {
        let output = signature.output();
        Cost::memory_bound(Cost::bytes(output) + (signature.inputs()[0].row_bytes() * output.rows()) as f64)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let (table, indices) = (inputs[0], inputs[1]);
        let source = move |row| table_row(table.desc, indices.desc, indices.bytes, row);
        if output.dtype() == DType::I32 {
            return Reference::row_bytes(move |row| {
                source(row).map_or(vec![0; output.row_bytes()], |row| table.gather(row))
            });
        }
        Reference::rows(output, Reference::MEMORY_BOUND, move |row| {
            source(row).map_or(vec![0.0; output.width()], |row| table.row(row))
        })
    }
}
