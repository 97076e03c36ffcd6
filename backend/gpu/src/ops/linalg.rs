//! Linear algebra other than the matmul, and the comparison of two tensors.

use super::args::{CountEqualParams, OutProdParams, SolveTriangularParams};
use super::formats::{check_rows, outer_strides};
use super::single::launch_threads;
use super::*;

const THREADS: u32 = 256;
/// A CTA tile of the outer products has this many rows, and this many columns.
const TILE: usize = 64;
const COUNT_THREADS: u32 = 1024;

const OUT_PROD: Kernel = Kernel::new("out_prod", Vec::new());
const SOLVE: Kernel = Kernel::new("solve_triangular", Vec::new());
const COUNT: Kernel = Kernel::new("count_equal", Vec::new());

pub(super) fn catalog() -> Vec<Kernel> {
    vec![OUT_PROD, SOLVE, COUNT]
}

pub(super) fn plan_out_prod(signature: &Signature) -> PlanResult {
    let (a, b, output) = (&signature.inputs()[0], &signature.inputs()[1], signature.output());
    let ([_, k, a_planes, a_volumes], [n, m, planes, volumes]) = (a.shape(), output.shape());
    check_width("a side of a factor", m.max(n).max(k))?;
    check_rows(output)?;
    let params = OutProdParams {
        a_strides: outer_strides(a),
        b_strides: b.strides().map(|stride| stride as u64),
        m: count(m),
        n: count(n),
        k: count(k),
        planes: count(planes),
        shares: [planes / a_planes, volumes / a_volumes].map(count),
        ..Zeroable::zeroed()
    };
    let tiles = n.div_ceil(TILE) * m.div_ceil(TILE) * planes * volumes;
    launch_threads(OUT_PROD, tiles * THREADS as usize, THREADS, move |at, first| OutProdParams {
        a: at.inputs[0],
        b: at.inputs[1],
        results: at.outputs[0],
        first,
        ..params
    })
}

pub(super) fn plan_solve_triangular(signature: &Signature) -> PlanResult {
    let [width, n, planes, volumes] = signature.output().shape();
    check_width("a side of a matrix", width.max(n))?;
    check_rows(signature.output())?;
    let strips = width.div_ceil(WARP as usize) * planes * volumes;
    launch_threads(SOLVE, strips * THREADS as usize, THREADS, move |at, first| SolveTriangularParams {
        matrices: at.inputs[0],
        sides: at.inputs[1],
        results: at.outputs[0],
        first,
        n: count(n),
        width: count(width),
    })
}

pub(super) fn plan_count_equal(signature: &Signature) -> PlanResult {
    let values = signature.inputs()[0].values();
    check_limits([("the number of values", values, i32::MAX as usize)])?;
    launch_once(COUNT, blocks(1, COUNT_THREADS), move |at| CountEqualParams {
        a: at.inputs[0],
        b: at.inputs[1],
        result: at.outputs[0],
        count: count(values),
        ..Zeroable::zeroed()
    })
}
