//! Ops that copy values, and at most change their type.

use super::*;

pub const OPS: Ops = &[
    ("ACC", set),
    ("CONCAT", concat),
    ("CONT", copy),
    ("CPY", copy),
    ("DUP", copy),
    ("REPEAT", repeat),
    ("SET", set),
    ("SET_ROWS", set_rows),
];

fn copy(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the source")?;
    if node.result().op() == "CPY" {
        // The destination, of which the node is a view.
        node.skip_source(1);
    }
    Ok(Op::Copy { to: node.result().dtype()? })
}

/// `SET` and `ACC`, which update a view of their destination.
fn set(node: &mut Node) -> Result<Op, Refusal> {
    let [row, plane, volume, offset] = [0, 1, 2, 3].map(|index| node.integer(index).cast_unsigned() as usize);
    let (is_in_place, adds) = (node.flag(4, "whether it is in place")?, node.result().op() == "ACC");
    if adds || !is_in_place {
        node.inputs(&["the destination", "the source"])?;
        let strides = [row, plane, volume];
        return Ok(Op::Map(if adds {
            Function::Acc { offset, strides }
        } else {
            Function::Set { offset, strides }
        }));
    }
    // The node is a view of the destination, the rest of which needs no copy.
    node.skip_source(0);
    let (shape, to) = (node.input(1, "the source")?.shape(), node.result().dtype()?);
    node.write_part(shape, [to.block_bytes(), row, plane, volume], offset)?;
    Ok(Op::Copy { to })
}

fn set_rows(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the rows", "the row indices"])?;
    // The table, of which the node is a view. Older hosts do not list it.
    node.skip_source(2);
    node.update();
    Ok(Op::SetRows)
}

fn repeat(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the source")?;
    Ok(Op::Repeat { shape: node.result().desc()?.shape() })
}

fn concat(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the first part", "the second part"])?;
    Ok(Op::Concat { axis: node.integer(0).cast_unsigned() as usize })
}
