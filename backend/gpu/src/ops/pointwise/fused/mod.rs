//! Fused pointwise ops: a generated kernel for each [`gyre_ops::Pointwise`].
//!
//! The source fixes the expression and the shape of a row. Addresses, constants, and the sizes and strides of the outer
//! axes are arguments, so a new number of rows needs no new kernel.

mod layout;
mod source;

use gyre_ops::convrot::Packed;
use gyre_ops::pointwise::Output;

use self::layout::Layout;
use crate::ops::args::PointwiseParams;
use crate::ops::matmul::int8::quantize::check_packed;
use crate::ops::*;
use crate::ops::{blocks, check_limits, count};

const MAX_OPERANDS: usize = 24;
const MAX_CONSTANTS: usize = 24;
/// AMD counts a grid's threads in 32 bits.
const MAX_THREADS: usize = (1 << 32) - (1 << 16);

pub(crate) fn plan(target: &Target, signature: &Signature) -> PlanResult {
    let pointwise = signature.pointwise().expect("the op is fused pointwise");
    let layout = Layout::new(target, signature, pointwise)?;
    let source::Source { text, operands, constants } = source::write(&layout, pointwise);
    let rows: usize = layout.outer.iter().product();
    let (mut padded_rows, mut scales) = (rows, 0);
    if let Output::Pack { .. } = pointwise.outputs[0] {
        check_packed(signature.output())?;
        let packed = Packed { depth: pointwise.width(), rows };
        (padded_rows, scales) = (packed.padded_rows(), packed.scales_offset());
    }
    check_limits([
        ("the number of fused pointwise operands", operands.len(), MAX_OPERANDS),
        ("the number of fused pointwise constants", constants.len(), MAX_CONSTANTS),
        ("the number of fused pointwise threads", padded_rows.saturating_mul(layout.lanes), MAX_THREADS),
    ])?;

    let (rows, scales) = (count(rows), scales as u64);
    let mut params = PointwiseParams { rows, padded_rows: count(padded_rows), ..Zeroable::zeroed() };
    params.constants[..constants.len()].copy_from_slice(&constants);
    for (axis, &size) in layout.outer.iter().enumerate() {
        (params.divisors[axis], params.sizes[axis]) = (Divisor::new(size), count(size));
    }
    for (argument, operand) in params.operands.iter_mut().zip(&operands) {
        argument.data = operand.offset as u64;
        argument.strides.iter_mut().zip(&operand.strides).for_each(|(to, &stride)| *to = stride as u64);
    }
    let geometry = blocks(padded_rows.div_ceil(layout.threads / layout.lanes), count(layout.threads));
    launch_once(Kernel::generated("pointwise", text), geometry, move |at| {
        // The planned addresses are offsets within their tensors.
        let mut params = PointwiseParams { quants: at.outputs[0], scales: at.outputs[0] + scales, ..params };
        for (argument, operand) in params.operands.iter_mut().zip(&operands) {
            argument.data += at
                .inputs
                .get(operand.tensor)
                .unwrap_or_else(|| &at.outputs[operand.tensor - at.inputs.len()]);
        }
        params
    })
}
