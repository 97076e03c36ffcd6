//! The checked description of one use of an op.

use std::fmt;
use std::sync::Arc;

use crate::{Op, Pointwise, Refusal, TensorDesc};

/// An op with operands that obey its shape rules. It is all that a gate sees of a node.
///
/// The operands of a [sweep](Op::is_elementwise) have any strides, and those of a reduction or a rotation have
/// contiguous rows. Other outputs are contiguous, and no output's values share memory. The inputs of the ConvRot
/// ops, of W4A8, of a convolution and of a group norm are contiguous, and those of an unfolding or a resizing have
/// any strides; those of other ops have contiguous rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    op: Op,
    inputs: Vec<TensorDesc>,
    output: TensorDesc,
    formula: Option<Arc<Pointwise>>,
}

impl Signature {
    /// Checks the operands against the op's rules.
    pub fn new(op: Op, inputs: Vec<TensorDesc>, output: TensorDesc) -> Result<Self, Refusal> {
        let expected = op.output(&inputs, Some(output.shape()))?;
        let result = output.operand("the result").typed(&[expected.dtype()])?.shaped(expected.shape())?;
        match op {
            Op::Reduce(_) | Op::Rope(_) => result.contiguous_rows()?.distinct()?,
            _ if op.is_elementwise() => result.distinct()?,
            _ => result.contiguous()?,
        };
        Ok(Self { op, inputs, output, formula: None })
    }

    /// Checks the operands against `formula`.
    #[doc(hidden)]
    pub fn of_pointwise(
        formula: Pointwise,
        inputs: Vec<TensorDesc>,
        output: TensorDesc,
    ) -> Result<Self, Refusal> {
        formula.check(&inputs, &output)?;
        Ok(Self { op: Op::Pointwise, inputs, output, formula: Some(Arc::new(formula)) })
    }

    /// What an [`Op::Pointwise`] computes.
    #[doc(hidden)]
    pub fn pointwise(&self) -> Option<&Pointwise> {
        self.formula.as_deref()
    }

    /// How many of the last inputs a fused op writes, as further results.
    #[doc(hidden)]
    pub fn extra_results(&self) -> usize {
        match self.op {
            Op::RopeCache(_) => 2,
            Op::MoeTopK(_) => 1,
            _ => self.pointwise().map_or(0, |formula| formula.outputs.len() - 1),
        }
    }

    /// Whether it updates a table by numbers that may name a row twice.
    #[doc(hidden)]
    pub fn may_repeat_rows(&self) -> bool {
        self.op == Op::SetRows && self.inputs[1].width() > 1 && !self.inputs[0].is_empty()
    }

    /// The output, and then the inputs that are written.
    #[doc(hidden)]
    pub fn results(&self) -> impl Iterator<Item = &TensorDesc> {
        [&self.output].into_iter().chain(&self.inputs[self.inputs.len() - self.extra_results()..])
    }

    /// The op.
    pub fn op(&self) -> Op {
        self.op
    }

    /// The inputs, in the op's order.
    pub fn inputs(&self) -> &[TensorDesc] {
        &self.inputs
    }

    /// The result.
    pub fn output(&self) -> &TensorDesc {
        &self.output
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs: Vec<String> = self.inputs.iter().map(TensorDesc::to_string).collect();
        write!(f, "{}({}) -> {}", self.op.name(), inputs.join(", "), self.output)
    }
}
