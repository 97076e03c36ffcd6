//! ggml's `ADD_ID`: adds rows of a table, chosen by id, as the biases of experts need.

use super::*;

// | `add_rows` (ggml's `ADD_ID`) | x, table, row indices | |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("add_rows", |_| Ok(Op::AddRows))];

pub(super) struct AddRows;

impl Definition for AddRows {
    fn properties(&self) -> Properties {
        Properties::new("add_rows").layout(Layout::Strided).in_place(0..1)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [x, table, ids] = exactly(inputs)?;
        let [width, rows, planes, _] = x.shape();
        x.operand("the input").typed(DType::FLOATS)?;
        table.operand("the table").typed(DType::FLOATS)?.shaped([width, table.shape()[1], 1, 1])?;
        ids.operand("the row indices").typed(&[DType::I32])?.shaped([rows, planes, 1, 1])?;
        x.compacted()
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let (x, table, ids) = (inputs[0], inputs[1], inputs[2]);
        Reference::rows(output, Reference::MEMORY_BOUND, move |row| {
            let [slot, token, _] = output.coordinates(row);
            let added =
                ids.index_below(table.desc.rows(), [slot, token, 0]).map_or(vec![0.0], |id| table.row(id));
            Function::Add.apply_to_rows(&x.row(row), &added)
        })
    }
}
