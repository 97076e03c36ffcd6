//! The checked description of one use of an op.

use std::fmt;
use std::sync::Arc;

use super::{Definition, Layout, Op, Pointwise};
use crate::tensor::{Refusal, TensorDesc};

/// An op with operands that obey its shape rules. It is all that a device's planner sees of a node.
///
/// The operands of an elementwise op or a copy have any strides, and those of a reduction or RoPE have contiguous
/// rows. Other outputs are contiguous, and no output's values share memory. The inputs of the ConvRot ops, of W4A8
/// and of a group norm are contiguous, and those of a convolution, im2col or a resize have any strides. Most other
/// ops need contiguous rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    op: Op,
    inputs: Vec<TensorDesc>,
    outputs: Vec<TensorDesc>,
    pointwise: Option<Arc<Pointwise>>,
}

impl Signature {
    /// Checks the operands against the op's rules. Any outputs after the first are inferred.
    pub fn new(op: Op, inputs: Vec<TensorDesc>, output: TensorDesc) -> Result<Self, Refusal> {
        Self::with_outputs(op, inputs, &[output])
    }

    /// The same with any number of the first outputs `stated`. They may differ from the inferred ones in layout.
    pub fn with_outputs(op: Op, inputs: Vec<TensorDesc>, stated: &[TensorDesc]) -> Result<Self, Refusal> {
        let mut outputs = op.outputs(&inputs, stated.first().map(TensorDesc::shape))?;
        Refusal::check_limit("the number of outputs", stated.len(), outputs.len())?;
        for (index, (output, &stated)) in outputs.iter_mut().zip(stated).enumerate() {
            let rule = stated.operand("the result").typed(&[output.dtype()])?.shaped(output.shape())?;
            match if index == 0 { op.definition(|op| op.properties().layout) } else { Layout::ContiguousRows }
            {
                Layout::Contiguous => rule.contiguous()?,
                Layout::ContiguousRows => rule.contiguous_rows()?.distinct()?,
                Layout::Strided => rule.distinct()?,
            };
            *output = stated;
        }
        Ok(Self { op, inputs, outputs, pointwise: None })
    }

    /// Checks the operands against a fused pointwise `expression`.
    #[doc(hidden)]
    pub fn of_expression(
        expression: Pointwise,
        inputs: Vec<TensorDesc>,
        outputs: Vec<TensorDesc>,
    ) -> Result<Self, Refusal> {
        expression.check(&inputs, &outputs)?;
        Ok(Self { op: Op::Pointwise, inputs, outputs, pointwise: Some(Arc::new(expression)) })
    }

    /// What an [`Op::Pointwise`] computes.
    #[doc(hidden)]
    pub fn pointwise(&self) -> Option<&Pointwise> {
        self.pointwise.as_deref()
    }

    /// The op.
    pub fn op(&self) -> Op {
        self.op
    }

    /// The inputs, in the op's order.
    pub fn inputs(&self) -> &[TensorDesc] {
        &self.inputs
    }

    /// The first output, which for most ops is the only one.
    pub fn output(&self) -> &TensorDesc {
        &self.outputs[0]
    }

    /// Every output, in the op's order.
    pub fn outputs(&self) -> &[TensorDesc] {
        &self.outputs
    }

    /// The input whose memory output `output` must be, because the op updates it.
    pub fn updated_input(&self, output: usize) -> Option<usize> {
        self.op.input_updated_by(output).filter(|_| output < self.outputs.len())
    }

    /// The error that a device may make in output `output`, relative to the largest magnitude in the same row.
    /// None demands the reference's bits.
    #[doc(hidden)]
    pub fn tolerance(&self, output: usize) -> Option<f32> {
        self.definition(|op| op.tolerance(output))
    }

    pub(super) fn definition<T>(&self, then: impl FnOnce(&dyn Definition) -> T) -> T {
        match self.pointwise() {
            Some(expression) => then(expression),
            None => self.op.definition(then),
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list =
            |descs: &[TensorDesc]| descs.iter().map(TensorDesc::to_string).collect::<Vec<_>>().join(", ");
        write!(f, "{}({}) -> {}", self.op.name(), list(&self.inputs), list(&self.outputs))
    }
}
