//! The checked description of one use of an op.

use std::fmt;
use std::sync::Arc;

use super::{Definition, Layout, Op, Pointwise, Role};
use crate::tensor::{Refusal, TensorDesc};

/// An op with operands that obey its shape rules. It is all that a device's planner sees of a node.
///
/// The operands of an elementwise op or a copy have any strides, and those of a reduction or RoPE have contiguous
/// rows. Other outputs are contiguous, and no output's values share memory. The inputs of the ConvRot ops, of W4A8,
/// of a convolution and of a group norm are contiguous, and those of im2col or a resize have any strides; those of
/// other ops have contiguous rows.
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
        let outputs = op.outputs(&inputs, Some(output.shape()))?;
        Self { op, inputs, outputs, pointwise: None }.stating(&[output])
    }

    /// The same with every output stated.
    pub fn with_outputs(op: Op, inputs: Vec<TensorDesc>, stated: &[TensorDesc]) -> Result<Self, Refusal> {
        let outputs = op.outputs(&inputs, stated.first().map(TensorDesc::shape))?;
        if stated.len() != outputs.len() {
            return Err(Refusal::parameter("the number of outputs", "that of the op", stated.len()));
        }
        Self { op, inputs, outputs, pointwise: None }.stating(stated)
    }

    /// Replaces the first inferred outputs with the `stated` ones, which may differ from them in layout alone.
    fn stating(mut self, stated: &[TensorDesc]) -> Result<Self, Refusal> {
        for (index, (output, &stated)) in self.outputs.iter_mut().zip(stated).enumerate() {
            let rule = stated.operand("the result").typed(&[output.dtype()])?.shaped(output.shape())?;
            match self.op.definition(|op| op.layout(index)) {
                Layout::Contiguous => rule.contiguous()?,
                Layout::ContiguousRows => rule.contiguous_rows()?.distinct()?,
                Layout::Strided => rule.distinct()?,
            };
            *output = stated;
        }
        Ok(self)
    }

    /// Checks the operands against a fused pointwise `expression`.
    #[doc(hidden)]
    pub fn of_pointwise(
        expression: Pointwise,
        inputs: Vec<TensorDesc>,
        output: TensorDesc,
    ) -> Result<Self, Refusal> {
        let read = (inputs.len() + 1).saturating_sub(expression.outputs.len()).min(inputs.len());
        let outputs = [&[output], &inputs[read..]].concat();
        expression.check(&inputs[..read], &outputs)?;
        Ok(Self { op: Op::Pointwise, inputs, outputs, pointwise: Some(Arc::new(expression)) })
    }

    /// What an [`Op::Pointwise`] computes.
    #[doc(hidden)]
    pub fn pointwise(&self) -> Option<&Pointwise> {
        self.pointwise.as_deref()
    }

    /// How many of the last inputs a fused op writes, as further results.
    #[doc(hidden)]
    pub fn extra_results(&self) -> usize {
        self.outputs.len() - 1
    }

    /// The output, and then the inputs that are written.
    #[doc(hidden)]
    pub fn results(&self) -> impl Iterator<Item = &TensorDesc> {
        self.outputs.iter()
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
        (0..self.inputs.len()).find(|&input| self.op.role(input) == Role::Update(output))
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
        write!(f, "{}({}) -> {}", self.op.name(), list(&self.inputs), list(&self.outputs[..1]))
    }
}
