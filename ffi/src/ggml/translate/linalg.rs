//! Linear algebra other than the matmul, and the comparison of two tensors.

use super::*;

pub const OPS: Ops = &[("COUNT_EQUAL", count_equal), ("OUT_PROD", out_prod), ("SOLVE_TRI", solve_tri)];

fn count_equal(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the first input", "the second input"]).map(|()| Op::CountEqual)
}

fn out_prod(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the first factor", "the second factor"]).map(|()| Op::OutProd)
}

fn solve_tri(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the matrices", "the right-hand sides"]).map(|()| Op::SolveTriangular)
}
