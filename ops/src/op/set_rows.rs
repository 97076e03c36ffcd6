//! Scattering rows into a table, as a KV cache is updated, and the removal of duplicates from their indices.

use std::collections::HashSet;

use super::*;

impl Signature {
    /// Whether it updates a table by indices that may name a row twice.
    #[doc(hidden)]
    pub fn may_repeat_rows(&self) -> bool {
        self.op() == Op::SetRows && self.inputs()[1].width() > 1 && !self.inputs()[0].is_empty()
    }
}

// | `set_rows` | rows, row indices, table | |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("set_rows", |_| Ok(Op::SetRows))];

pub(super) struct SetRows;

impl Definition for SetRows {
    fn properties(&self) -> Properties {
        Properties::new("set_rows").layout(Layout::Strided).state(2, 0)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [source, indices, table] = exactly(inputs)?;
        copy::check_conversion(source.dtype(), table.dtype())?;
        let [width, rows, planes, volumes] = source.shape();
        let [_, index_planes, index_volumes, _] = indices.shape();
        table.operand("the table").shaped([width, table.shape()[1], planes, volumes])?;
        indices
            .operand("the row indices")
            .typed(&[DType::I32, DType::I64])?
            .shaped([rows, index_planes, index_volumes, 1])?
            .tiling([rows, planes, volumes, 1])?;
        Ok(table)
    }

    fn cost(&self, signature: &Signature) -> Cost {
        let source = &signature.inputs()[0];
        Cost::memory_bound(Cost::bytes(source) + (signature.output().row_bytes() * source.rows()) as f64)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let (source, indices) = (inputs[0], inputs[1]);
        Reference::whole(move |outputs| {
            for row in 0..source.desc.rows() {
                let coordinates @ [_, plane, volume] = source.desc.coordinates(row);
                if let Some(index) = indices.index_below(output.shape()[1], coordinates) {
                    let blocks = copy::convert(source.desc.dtype(), output.dtype(), source.gather(row));
                    outputs[0].scatter(output.broadcast_row([index, plane, volume]), &blocks);
                }
            }
        })
    }
}

pub(super) struct LastRows;

impl Definition for LastRows {
    fn properties(&self) -> Properties {
        Properties::new("last_rows")
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [indices] = exactly(inputs)?;
        let [length, planes, volumes, _] = indices.shape();
        indices
            .operand("the row indices")
            .typed(&[DType::I32, DType::I64])?
            .shaped([length, planes, volumes, 1])?;
        indices.compacted()
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        Reference::row_bytes(move |row| {
            let [row, plane, _] = output.coordinates(row);
            let (mut later, mut indices) = (HashSet::new(), vec![-1; output.width()]);
            for (column, kept) in indices.iter_mut().enumerate().rev() {
                let index = inputs[0].index_below(usize::MAX, [column, row, plane]);
                *kept = index.filter(|&index| later.insert(index)).map_or(-1, |index| index as i64);
            }
            indices
                .iter()
                .flat_map(|index| index.to_le_bytes().into_iter().take(output.dtype().block_bytes()))
                .collect()
        })
    }
}
